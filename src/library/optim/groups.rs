//! What the optimizers share.

#[tensorweld::model]
pub mod groups {
    use tensorweld::prelude::*;

    /// An optimizer's parameters, in groups that have their own settings. `S` is what it keeps for
    /// each parameter.
    #[derive(Clone, Debug)]
    pub struct Groups<S>(pub Vec<Group<S>>);

    /// Parameters that share a learning rate and a weight decay.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Group<S> {
        /// Each parameter, with what is kept for it.
        pub members: Vec<(Param, S)>,
        /// Multiplies the learning rate.
        pub lr_scale: f64,
        /// The weight decay.
        pub weight_decay: f64,
    }

    impl<S: State> Groups<S> {
        /// One group.
        pub fn new(members: Vec<(Param, S)>, weight_decay: f64) -> Self {
            Self(vec![Group { members, lr_scale: 1.0, weight_decay }]).checked()
        }

        /// Adds a group with the first one's weight decay.
        pub fn and(mut self, members: Vec<(Param, S)>) -> Self {
            self.0.push(Group { members, lr_scale: 1.0, weight_decay: self.0[0].weight_decay });
            self.checked()
        }

        /// Sets the weight decay of the last group.
        pub fn weight_decay(mut self, weight_decay: f64) -> Self {
            assert!(weight_decay >= 0.0, "the weight decay {weight_decay} is negative");
            self.0.iter_mut().rev().take(1).for_each(|last| last.weight_decay = weight_decay);
            self
        }

        /// Sets what multiplies the learning rate of the last group.
        pub fn lr_scale(mut self, lr_scale: f64) -> Self {
            assert!(lr_scale >= 0.0, "the learning rate's scale {lr_scale} is negative");
            self.0.iter_mut().rev().take(1).for_each(|last| last.lr_scale = lr_scale);
            self
        }

        /// Subtracts from each parameter that has a gradient its rate times what `direction` makes
        /// of that f32 gradient and of what is kept for it. Weight decay shrinks the parameter if
        /// `decoupled`, and is otherwise added to the gradient.
        pub fn descend(
            &self,
            grads: &Grads,
            lr: impl Into<Operand>,
            decoupled: bool,
            direction: impl Fn(Tensor, &S) -> Tensor,
        ) {
            let lr = Tensor::full((), lr);
            for group in &self.0 {
                let lr = if group.lr_scale == 1.0 { lr } else { lr * group.lr_scale };
                let shrink = 1.0 - lr * group.weight_decay;
                for (param, kept) in &group.members {
                    let Some(gradient) = grads.get(*param) else { continue };
                    let mut gradient = gradient.to_dtype(DType::F32);
                    let mut value = param.get().to_dtype(DType::F32);
                    if group.weight_decay > 0.0 && decoupled {
                        value *= shrink;
                    } else if group.weight_decay > 0.0 {
                        gradient += value * group.weight_decay;
                    }
                    grads.when(*param, true, || param.set(value - direction(gradient, kept) * lr));
                }
            }
        }

        fn checked(self) -> Self {
            let members = self.0.iter().flat_map(|group| &group.members);
            let trained = members.filter(|(param, _)| !param.is_frozen()).count();
            assert!(trained == self.params().len(), "the optimizer has a parameter twice");
            self
        }
    }

    /// An f32 buffer of the parameter's shape.
    pub fn zeros(param: Param) -> Buffer {
        Buffer::new(Tensor::zeros(param.shape()))
    }
}
