//! Experts, recurrences and graphs.

#[tensorweld::model]
pub mod irregular {
    use tensorweld::nn::{Linear, Lstm, Routing, normal};
    use tensorweld::prelude::*;

    pub struct Experts {
        pub router: Linear,
        pub up: Param,
        pub down: Param,
    }

    /// Two layers of 32 experts, of which each token uses two. No token is dropped.
    pub struct Moe {
        pub layers: Vec<Experts>,
    }

    impl Moe {
        pub fn new(width: usize) -> Self {
            let layer = |_| Experts {
                router: Linear::without_bias(width, 32),
                up: normal((32, width, width), 0.02),
                down: normal((32, width, width), 0.02),
            };
            Self { layers: (0..2).map(layer).collect() }
        }

        pub fn loss(&self, x: Tensor, y: Tensor) -> Tensor {
            let mut x = x;
            for layer in &self.layers {
                let (scores, chosen) = layer.router.forward(x).to_dtype(DType::F32).topk(2, -1);
                let routing = Routing::new(chosen, 32);
                let hidden = routing.matmul(routing.dispatch(x), layer.up.get().t()).gelu();
                x += routing.combine(routing.matmul(hidden, layer.down.get()), scores.softmax(-1));
            }
            x.mse_loss(y)
        }
    }

    pub struct Recurrent {
        pub layers: Vec<Lstm>,
    }

    impl Recurrent {
        pub fn new(width: usize) -> Self {
            Self { layers: (0..2).map(|_| Lstm::new(width, width)).collect() }
        }

        pub fn loss(&self, x: Tensor, y: Tensor) -> Tensor {
            self.layers.iter().fold(x, |x, layer| layer.forward(x)).mse_loss(y)
        }
    }

    /// A gated linear recurrence, as in minGRU and Griffin.
    pub struct MinGru {
        pub layers: Vec<Linear>,
    }

    impl MinGru {
        pub fn new(width: usize) -> Self {
            Self { layers: (0..2).map(|_| Linear::new(width, 2 * width)).collect() }
        }

        pub fn loss(&self, x: Tensor, y: Tensor) -> Tensor {
            let mut x = x;
            for layer in &self.layers {
                let halves = layer.forward(x).to_dtype(DType::F32).transpose(0, 1).chunk(2, -1);
                let (gate, new) = (halves[0].sigmoid(), halves[1].sigmoid());
                let blank = Tensor::zeros((x.size(0), x.size(2)));
                let (_, all) = scan(blank, (1.0 - gate, gate * new), |h, (keep, add)| {
                    let h = keep * h + add;
                    (h, h)
                });
                x += all.transpose(0, 1);
            }
            x.mse_loss(y)
        }
    }

    /// Three rounds of summing neighbours' features, over edges `[2, count]`.
    pub struct Gnn {
        pub layers: Vec<Linear>,
    }

    impl Gnn {
        pub fn new(width: usize) -> Self {
            Self { layers: (0..3).map(|_| Linear::new(width, width)).collect() }
        }

        pub fn loss(&self, x: Tensor, edges: Tensor) -> Tensor {
            let mut h = x;
            for layer in &self.layers {
                let messages = h.index_select(0, edges.select(0, 0)) * 0.1;
                h = layer.forward(h.index_add(0, edges.select(0, 1), messages)).relu();
            }
            h.mse_loss(x)
        }
    }
}
