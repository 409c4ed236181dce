/// What the layers remember of the sequences that are being served.
#[tensorweld::model]
pub mod cache {
    use tensorweld::nn::{GatedDeltaNet, KvCache};
    use tensorweld::prelude::*;

    /// How many positions a page holds: one tile of attention's keys.
    pub const PAGE: usize = 64;

    /// Where the sequences of one call are in the cache.
    #[derive(Clone, Copy, Debug)]
    pub struct Batch {
        /// `[batch]`: the slot that holds each one's recurrent state.
        pub slots: Tensor,
        /// `[batch]`: how many positions each has had. At zero, its slot starts anew.
        pub starts: Tensor,
        /// `[batch, count]`: each one's pages, in order.
        pub pages: Tensor,
    }

    impl Batch {
        /// Each sequence's part of `state`, whose first axis is the slots.
        fn read(&self, state: Buffer) -> Tensor {
            state.get().index_select(0, self.slots)
        }

        /// Replaces those parts where they lie. `state` has four axes.
        fn write(&self, state: Buffer, parts: Tensor) {
            state.set(state.get().write_paged(
                self.slots.unsqueeze(1),
                self.slots.zeros_like(),
                parts,
            ));
        }
    }

    /// One block's cache.
    #[derive(Clone, Copy, Debug)]
    #[non_exhaustive]
    pub struct LayerCache {
        pub(crate) pages: Option<KvCache>,
        /// For each slot, a convolution's last inputs and each head's matrix.
        pub(crate) slots: Option<(Buffer, Buffer)>,
    }

    impl LayerCache {
        pub(crate) fn paged(shape: [usize; 4], dtype: DType) -> Self {
            let pages = KvCache::new(shape);
            pages.to_dtype(dtype);
            Self { pages: Some(pages), slots: None }
        }

        pub(crate) fn recurrent(mixer: &GatedDeltaNet, slots: usize) -> Self {
            let (recent, matrices) = mixer.blank(slots);
            Self {
                pages: None,
                slots: Some((Buffer::new(recent.unsqueeze(1)), Buffer::new(matrices))),
            }
        }

        pub(crate) fn attend(
            &self,
            batch: &Batch,
            [q, k, v]: [Tensor; 3],
            score: impl FnOnce(Tensor) -> Tensor,
        ) -> Tensor {
            let Some(KvCache { keys, values }) = self.pages else {
                panic!("this cache is another block's")
            };
            keys.set(keys.get().write_paged(batch.pages, batch.starts, k));
            values.set(values.get().write_paged(batch.pages, batch.starts, v));
            q.paged_attention(keys.get(), values.get(), batch.pages, batch.starts, None, score)
        }

        pub(crate) fn resume(&self, batch: &Batch, mixer: &GatedDeltaNet, x: Tensor) -> Tensor {
            let Some((recent, matrices)) = self.slots else {
                panic!("this cache is another block's")
            };
            let is_new = batch.starts.eq(0).reshape((x.size(0), 1, 1, 1));
            let old = |state: Buffer| batch.read(state).masked_fill(is_new, 0.0);
            let (y, new) = mixer.resume(x, (old(recent).squeeze(1), old(matrices)));
            batch.write(recent, new.0.unsqueeze(1));
            batch.write(matrices, new.1);
            y
        }
    }
}
