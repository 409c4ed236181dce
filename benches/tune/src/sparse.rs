//! Sorts, selections and scatters, each of `rows` rows of `length` elements.

use tensorweld::prelude::*;

use crate::job::Job;

pub type Operation = Box<dyn Fn(Tensor, Tensor) -> Tensor>;

/// The subject as a function of normal floats and of integers `below` a bound, if it is one of these.
pub fn operation(job: &Job) -> Option<Operation> {
    let [count, below] = [job.get("count", 5), job.get("below", 32)].map(|size| size as usize);
    Some(match &*job.subject {
        "sort" => Box::new(|x, _| x.argsort(1, false)),
        "sort_integers" => Box::new(|_, ids| ids.argsort(1, false)),
        "sort_clamped" => Box::new(move |_, ids| ids.clamp(0, below as i64 - 1).argsort(1, false)),
        "topk" => Box::new(move |x, _| x.topk(count, 1).1),
        "route" => Box::new(move |x, _| x.topk(count, 1).1.reshape(-1).argsort(0, false)),
        "nucleus" => Box::new(|x, _| (x * 4.0).keep_top_p(0.9, 1.0).sample(1.0)),
        "bincount" => Box::new(move |_, ids| ids.bincount(below)),
        "scatter" => Box::new(move |x, ids| Tensor::zeros((x.size(0), below)).scatter(1, ids, x)),
        "scatter_add" => {
            Box::new(move |x, ids| Tensor::zeros((x.size(0), below)).scatter_add(1, ids, x))
        }
        "cumsum" => Box::new(|x, _| x.cumsum(1)),
        "index_add" => Box::new(move |x, ids| {
            let ids = ids.reshape(-1).narrow(0, 0, x.size(0));
            Tensor::zeros((below, x.size(1))).index_add(0, ids, x)
        }),
        _ => return None,
    })
}
