//! Data-parallel jobs, whose ranks are threads here.

use std::sync::{Arc, Barrier, Mutex};
use std::thread;

use tensorweld::__private::named_slots;
use tensorweld::nn::Linear;
use tensorweld::optim::AdamW;
use tensorweld::prelude::*;
use tensorweld::{ErrorKind, Result};
use tensorweld_codegen_cuda::Tier;
use tensorweld_ir::plan::Exchange;
use tensorweld_ir::{Literal, Module, Precision, Recording};
use tensorweld_runtime::Ranks;
use tensorweld_runtime::embed::{self, Group};
use tensorweld_tests::{Backend, Recorded, Value, program};

const WIDTH: usize = 21;
pub const LEARN: usize = 0;
const DRAW: usize = 1;

struct Thread {
    rank: usize,
    meeting: Arc<(Barrier, Vec<Mutex<Vec<f32>>>)>,
}

impl Thread {
    fn gather(&self, own: Vec<f32>) -> Vec<Vec<f32>> {
        let (barrier, places) = &*self.meeting;
        *places[self.rank].lock().unwrap() = own;
        barrier.wait();
        let all = places.iter().map(|place| place.lock().unwrap().clone()).collect();
        barrier.wait();
        all
    }
}

impl Group for Thread {
    fn rank(&self) -> usize {
        self.rank
    }

    fn count(&self) -> usize {
        self.meeting.1.len()
    }

    fn local_rank(&self) -> usize {
        self.rank
    }

    fn broadcast(&self, bytes: &mut [u8]) -> Result<()> {
        let all = self.gather(bytes.iter().map(|&byte| byte.into()).collect());
        bytes.iter_mut().zip(&all[0]).for_each(|(byte, &first)| *byte = first as u8);
        Ok(())
    }

    fn sum(&self, values: &mut [f32]) -> Result<()> {
        let all = self.gather(values.to_vec());
        (0..).zip(values).for_each(|(at, value)| *value = all.iter().map(|own| own[at]).sum());
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        Ok(())
    }
}

fn job<T: Send>(count: usize, work: impl Fn(&Ranks) -> T + Sync) -> Vec<T> {
    let meeting = Arc::new((Barrier::new(count), (0..count).map(|_| Mutex::default()).collect()));
    let ranks = (0..count).map(|rank| embed::ranks(Thread { rank, meeting: meeting.clone() }));
    let work = &work;
    thread::scope(|scope| {
        let threads: Vec<_> = ranks.map(|own| scope.spawn(move || work(&own))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

pub fn network(width: usize, layers: usize, averages: bool) -> Module {
    let mut recording = Recording::begin(Precision::F32);
    let net: Vec<Linear> = (0..layers).map(|_| Linear::new(width, width)).collect();
    let optimizer = AdamW::new(net.params());
    recording.name_state(vec![named_slots(0, "Net", &net), named_slots(1, "AdamW", &optimizer)]);
    recording.begin_entry("learn", true);
    let x = recording.input("x", DType::F32, (Dim::up_to(16).named("B"), width));
    let loss = net.iter().fold(x, |x, layer| layer.forward(x).tanh()).mse_loss(x);
    let own = loss.backward();
    let (all, mean) =
        if averages { (own.all_reduce(), loss.all_reduce()) } else { (own.clone(), loss) };
    optimizer.step(all.clip_norm(1.0), 0.01);
    recording.end_entry(&[mean, all.norm(), own.norm()]);
    recording.begin_entry("draw", true);
    recording.end_entry(&[Tensor::ones(64).dropout(0.5)]);
    recording.finish(Vec::new()).unwrap()
}

/// The mean loss, the norm of the mean gradient and that of the rank's own, for each of three steps.
pub fn learn(model: &mut Recorded, module: &Module, rows: std::ops::Range<usize>) -> Vec<[f32; 3]> {
    let width = module.schema.entries[LEARN].inputs[0].shape[1].at_bounds() as usize;
    let elements = (rows.start * width..rows.end * width).map(|i| Literal::Float((i as f32).sin()));
    let x =
        Value { dtype: DType::F32, shape: vec![rows.len(), width], elements: elements.collect() };
    let step = |_| {
        let results = model.call(&module.schema, LEARN, std::slice::from_ref(&x)).unwrap();
        [0, 1, 2].map(|number| results[number].elements[0].as_f32())
    };
    (0..3).map(step).collect()
}

pub fn assert_close(ours: f32, wanted: f32) {
    assert!((ours - wanted).abs() <= 1e-5 * wanted.abs(), "{ours} is not {wanted}");
}

fn ranks_learn_as_one_larger_batch(backend: Backend) {
    let (module, folder) = (network(WIDTH, 2, true), tempfile::tempdir().unwrap());
    let (program, path) = (program(&module, backend), folder.path().join("state"));
    let mut alone = backend.build(Recorded::builder(program).seed(5));
    let whole = learn(&mut alone, &module, 0..12);

    let first = job(3, |ranks| {
        let builder = Recorded::builder(program).seed(5 + ranks.rank() as u64);
        let mut model = backend.build(builder.ranks(ranks));
        let steps = learn(&mut model, &module, 4 * ranks.rank()..4 * ranks.rank() + 4);
        if ranks.rank() == 1 {
            model.save_state(&path).unwrap();
        }
        let mask = model.call(&module.schema, DRAW, &[]).unwrap();
        (steps, model.get::<f32>("0.weight").unwrap().to_vec().unwrap(), mask)
    });
    for (rank, (steps, weights, mask)) in first.iter().enumerate() {
        for (own, wanted) in steps.iter().zip(&whole) {
            assert_close(own[0], wanted[0]);
            assert_close(own[1], wanted[1]);
            assert!(own[2] != own[1], "a rank's own gradients were overwritten");
        }
        assert_eq!(*weights, first[0].1);
        assert!(first[..rank].iter().all(|other| other.2 != *mask));
    }

    let resumed = job(3, |ranks| {
        let mut model = backend.build(Recorded::builder(program).ranks(ranks));
        model.load_state(&path).unwrap();
        model.call(&module.schema, DRAW, &[]).unwrap()
    });
    assert!(resumed.iter().eq(first.iter().map(|rank| &rank.2)));
}

#[test]
fn ranks_learn_as_one_larger_batch_on_the_cpu() {
    ranks_learn_as_one_larger_batch(Backend::Cpu);
}

#[test]
#[cfg_attr(not(emulator), ignore = "needs Linux and g++")]
fn ranks_learn_as_one_larger_batch_in_emulation() {
    ranks_learn_as_one_larger_batch(Backend::Emulated);
}

#[test]
fn ranks_that_would_drift_apart_are_refused() {
    let programs =
        [network(2, 1, false), network(3, 1, false)].map(|own| program(&own, Backend::Cpu));
    for (is_mixed, wanted) in [(false, "calls `all_reduce`"), (true, "another model")] {
        for error in job(2, |ranks| {
            let builder = Recorded::builder(programs[usize::from(is_mixed) * ranks.rank()]);
            builder.ranks(ranks).build(&Backend::Cpu.device()).err().unwrap()
        }) {
            assert_eq!(error.kind(), ErrorKind::Input);
            assert!(error.to_string().contains(wanted), "{error}");
        }
    }
}

#[test]
fn buckets_leave_during_the_backward_pass_and_cost_one_rank_nothing() {
    let plan = |averages| {
        let module = tensorweld_ir::rewrite::rewrite(&network(2048, 6, averages));
        tensorweld_codegen_cuda::compile(&module, Tier::Sm90a).plan
    };
    let work = |averages| {
        let steps = plan(averages).settled(false).entries.swap_remove(LEARN).steps;
        assert!(steps.iter().all(|step| step.exchange == Exchange::None));
        (steps.len(), steps.iter().map(|step| step.cost.flops.at_bounds()).sum::<i64>())
    };
    assert_eq!(work(true), work(false));

    let steps = plan(true).settled(true).entries.swap_remove(LEARN).steps;
    let first_average = steps.iter().position(|step| matches!(step.exchange, Exchange::Average(_)));
    let first_wait = steps.iter().position(|step| step.exchange == Exchange::Awaits);
    let between = &steps[first_average.unwrap()..first_wait.unwrap()];
    assert!(between.iter().filter(|step| step.function.starts_with("matmul")).count() >= 3);
    assert!(between.iter().filter(|step| step.function.starts_with("all_reduce")).count() >= 3);
}

/// With a rank for each GPU.
#[test]
#[ignore = "needs a GPU and NCCL"]
fn nccl_averages_inside_the_graph() {
    let cards = (0..8).take_while(|&number| tensorweld::Device::cuda(number).is_ok()).count();
    let module = network(2048, 6, true);
    let (program, rows) = (program(&module, Backend::Gpu), 16 / cards);
    let whole =
        learn(&mut Backend::Gpu.build(Recorded::builder(program)), &module, 0..rows * cards);
    for is_plain in [false, true] {
        for steps in job(cards, |ranks| {
            let builder = Recorded::builder(program).ranks(ranks).exchanges_alone(true);
            let mut model =
                builder.plain_launches(is_plain).build(&ranks.device().unwrap()).unwrap();
            assert!(model.explain().contains("all_reduce"));
            learn(&mut model, &module, rows * ranks.rank()..rows * (ranks.rank() + 1))
        }) {
            steps.iter().zip(&whole).for_each(|(own, wanted)| assert_close(own[0], wanted[0]));
        }
    }
}

tensorweld_tests::on_each_adapter!(ranks_learn_as_one_larger_batch);
