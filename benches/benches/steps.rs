//! One step of each workload under criterion: on the GPU if there is one, otherwise on the CPU.

mod workloads;

use criterion::{Criterion, SamplingMode, criterion_group, criterion_main};
use tensorweld::Device;
use tensorweld_benches::Data;

fn steps(criterion: &mut Criterion) {
    let device = Device::auto().unwrap();
    let mut group = criterion.benchmark_group(device.to_string());
    group.sampling_mode(SamplingMode::Flat).sample_size(20);
    for (name, start) in workloads::available(&device) {
        // A workload that the filter leaves out is never started.
        let mut workload = None;
        group.bench_function(name, |bencher| {
            let workload = workload
                .get_or_insert_with(|| start(&device, false, &mut Data::new(&device)).unwrap());
            bencher.iter_custom(|steps| workload.time(steps).unwrap());
        });
    }
    group.finish();
}

criterion_group!(benches, steps);
criterion_main!(benches);
