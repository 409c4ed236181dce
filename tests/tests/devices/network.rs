//! A job whose ranks are processes that NCCL takes for machines.

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;

use tensorweld::Result;
use tensorweld_ir::{DType, Literal};
use tensorweld_runtime::embed::{self, Group};
use tensorweld_tests::{Backend, Recorded, Value, program};

use crate::ranks::{LEARN, assert_close, learn, network};

/// One of two processes.
struct Peer {
    rank: usize,
    link: UnixStream,
}

impl Peer {
    /// Gives the other rank's bytes.
    fn trade(&self, own: &[u8]) -> Vec<u8> {
        let mut other = own.to_vec();
        (&self.link).write_all(own).and_then(|()| (&self.link).read_exact(&mut other)).unwrap();
        other
    }
}

impl Group for Peer {
    fn rank(&self) -> usize {
        self.rank
    }

    fn count(&self) -> usize {
        2
    }

    fn local_rank(&self) -> usize {
        0
    }

    fn broadcast(&self, bytes: &mut [u8]) -> Result<()> {
        let other = self.trade(bytes);
        if self.rank == 1 {
            bytes.copy_from_slice(&other);
        }
        Ok(())
    }

    fn sum(&self, values: &mut [f32]) -> Result<()> {
        for value in values {
            *value += f32::from_le_bytes(self.trade(&value.to_le_bytes()).try_into().unwrap());
        }
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        self.trade(&[0]);
        Ok(())
    }
}

/// Two processes share a GPU. With a host id each, NCCL takes them for two machines, and averages
/// through its host nodes and sockets.
#[test]
#[ignore = "needs a GPU and NCCL"]
fn nccl_averages_over_a_network_and_gives_up_on_a_lost_rank() {
    const ROLE: &str = "TENSORWELD_TEST_RANK";
    let Ok(role) = std::env::var(ROLE) else {
        for fate in ["stalls", "dies"] {
            let links = <[UnixStream; 2]>::from(UnixStream::pair().unwrap());
            let children = (0..).zip(links).map(|(rank, link)| {
                let mut child = Command::new(std::env::current_exe().unwrap());
                child.args(["--ignored", "--nocapture", "nccl_averages_over_a_network"]);
                child.env(ROLE, format!("{rank} {fate}")).env("NCCL_HOSTID", format!("host{rank}"));
                child.env("NCCL_SOCKET_IFNAME", "lo").env("NCCL_IB_DISABLE", "1");
                child.env("TENSORWELD_RANK_TIMEOUT", if fate == "stalls" { "8" } else { "600" });
                child.stdin(OwnedFd::from(link)).spawn().unwrap()
            });
            let ended =
                children.collect::<Vec<_>>().into_iter().map(|mut child| child.wait().unwrap());
            assert!(ended.collect::<Vec<_>>().iter().all(|status| status.success()), "{fate}");
        }
        return;
    };
    let (rank, stalls) = (usize::from(role.starts_with('1')), role.ends_with("stalls"));
    let link = std::io::stdin().as_fd().try_clone_to_owned().unwrap().into();
    let (ranks, module) = (embed::ranks(Peer { rank, link }), network(2048, 6, true));
    let program = program(&module, Backend::Gpu);
    let whole = learn(&mut Backend::Gpu.build(Recorded::builder(program)), &module, 0..16);
    let mut model = Backend::Gpu.build(Recorded::builder(program).ranks(&ranks));
    for (own, wanted) in learn(&mut model, &module, 8 * rank..8 * rank + 8).iter().zip(&whole) {
        assert_close(own[0], wanted[0]);
        assert!((own[1] - wanted[1]).abs() <= 1e-3 * wanted[1], "{own:?} is not {wanted:?}");
    }
    ranks.clone().finish().unwrap();
    match rank {
        0 => {
            let x = Value {
                dtype: DType::F32,
                shape: vec![8, 2048],
                elements: vec![Literal::Float(0.0); 8 * 2048],
            };
            let error = model.call(&module.schema, LEARN, &[x]).unwrap_err().to_string();
            assert!(
                error.contains(if stalls { "have not joined" } else { "an average over" }),
                "{error}"
            );
            assert!(model.get::<f32>("0.weight").and_then(|weight| weight.to_vec()).is_err());
        }
        _ if stalls => {}
        _ => std::process::exit(0),
    }
    if stalls {
        ranks.finish().unwrap();
    }
}
