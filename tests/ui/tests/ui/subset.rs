const OUTSIDE: usize = 3;

#[tensorweld::model]
mod net {
    use tensorweld::prelude::*;

    use super::OUTSIDE;

    const B: Dim = Dim::up_to(32);
    const RATE: f32 = 0.1;
    static SHARED: usize = 1;

    fn sized<const N: usize>() {}

    fn fresh<T: Default>() -> T {
        T::default()
    }

    #[forward]
    fn refused(x: Tensor![f32; B]) -> Tensor {
        dbg!(x);
        #[cfg(unix)]
        let x = x.exp();
        x
    }

    #[forward]
    fn needs_inference() -> Tensor {
        Tensor::zeros(fresh::<usize>())
    }

    #[forward]
    fn reversed(x: Tensor![f32; 2]) -> Tensor {
        Tensor::cat(x.chunk(2, 0).into_iter().map(Tensor::exp).rev(), 0)
    }

    #[forward]
    fn out_of_bounds(x: Tensor![f32; 2]) -> Tensor {
        x.chunk(2, 0)[2]
    }

    #[forward]
    fn asserted(x: Tensor![f32; B, 5]) {
        assert!(x.size(1) == Dim::from(4), "{x:?} is too wide");
    }
}

fn main() {}
