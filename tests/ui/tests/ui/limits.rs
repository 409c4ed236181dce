#[tensorweld::model]
mod net {
    use tensorweld::prelude::*;

    fn deeper(depth: i64) -> i64 {
        if depth < 0 { 0 } else { deeper(depth + 1) }
    }

    #[forward]
    fn endless() {
        let mut turns = 0_u64;
        while turns != 1 {
            turns += 2;
        }
    }

    #[forward]
    fn recursive() -> Tensor {
        Tensor::full((), deeper(0))
    }

    #[forward]
    fn unrolled(mut x: Tensor![f32; 4]) -> Tensor {
        for _ in 0..100_000_000 {
            x = x.softmax(0);
        }
        x
    }

    #[forward]
    fn enormous() -> Tensor {
        Tensor::zeros((1_i64 << 30, 1_i64 << 30))
    }
}

fn main() {}
