//! CUDA graphs. They are built node by node, because capturing a stream would also capture what
//! other threads queue on it meanwhile, such as the read of a result.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use super::library::call;
use super::sys::{self, Edge, Handle, KernelNode};
use super::watchdog::Watched;
use super::{Context, Nvidia, cluster, parameter};
use crate::Result;
use crate::cuda::driver::{Dispatch, Driver, Graph, StreamId};

/// `CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC` and `CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC`.
const EARLY: Edge = Edge { from_port: 1, to_port: 0, kind: 1, reserved: [0; 5] };

/// Kernels that each depend on the one before, and beside them a chain of averages.
pub(super) struct Chain {
    context: Context,
    /// Kept because an update names one of its nodes.
    graph: Handle,
    /// For each launch; null for an average.
    nodes: Vec<Handle>,
    executable: Handle,
    /// What averages, if anything does.
    communicator: Option<Arc<Watched>>,
}

// SAFETY: a graph may be used from any thread, by one at a time, which `&mut self` ensures.
unsafe impl Send for Chain {}

impl Chain {
    pub fn new(gpu: &Nvidia, stream: StreamId, dispatches: &[Dispatch]) -> Result<Chain> {
        let context = gpu.context;
        context.enter()?;
        let mut graph = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuGraphCreate(&mut graph, 0)) }?;
        let mut chain = Chain {
            context,
            graph,
            nodes: Vec::new(),
            executable: ptr::null_mut(),
            communicator: None,
        };
        let mut last_kernel = None;
        for dispatch in dispatches {
            let kernel =
                dispatch.average.is_none().then(|| chain.add(dispatch, last_kernel)).transpose()?;
            chain.nodes.push(kernel.unwrap_or(ptr::null_mut()));
            last_kernel = kernel.or(last_kernel);
        }
        if dispatches.iter().any(|dispatch| dispatch.average.is_some()) {
            let (communicator, side) = (gpu.communicator(stream)?, gpu.create_stream()?);
            let added = chain.add_averages(&communicator, side, dispatches);
            gpu.destroy_stream(side);
            chain.communicator = Some(communicator);
            added?;
        }
        // SAFETY: the graph is live.
        unsafe { call!(cuGraphInstantiateWithFlags(&mut chain.executable, graph, 0)) }?;
        Ok(chain)
    }

    fn add(&self, dispatch: &Dispatch, previous: Option<Handle>) -> Result<Handle> {
        let (mut node, mut parameter) = (ptr::null_mut(), parameter(dispatch));
        let description = describe(dispatch, &mut parameter);
        // SAFETY: the graph and its nodes are live, and the driver copies what it is pointed to.
        unsafe {
            call!(cuGraphAddKernelNode_v2(&mut node, self.graph, ptr::null(), 0, &description))?;
            if let Some(attribute) = cluster(dispatch) {
                call!(cuGraphKernelNodeSetAttribute(node, attribute.id, &attribute.value))?;
            }
            if let Some(previous) = &previous {
                let edge = if dispatch.early { &EARLY } else { ptr::null() };
                call!(cuGraphAddDependencies_v2(self.graph, previous, &node, edge, 1))?;
            }
        }
        Ok(node)
    }

    /// Captures the averages from `side`, a stream that nothing else knows: NCCL has no other way
    /// into a graph. They share one capture, since only within one does NCCL order the host nodes
    /// that feed the network.
    fn add_averages(
        &self,
        communicator: &Watched,
        side: StreamId,
        dispatches: &[Dispatch],
    ) -> Result<()> {
        let (stream, mode) = (side.0 as _, sys::STREAM_CAPTURE_MODE_RELAXED);
        // SAFETY: the handles are live, and the pointers are to locals.
        unsafe {
            call!(cuStreamBeginCaptureToGraph(
                stream,
                self.graph,
                ptr::null(),
                ptr::null(),
                0,
                mode
            ))?;
            let waits = self.capture(communicator, side, dispatches);
            let ended = call!(cuStreamEndCapture(stream, &mut ptr::null_mut()));
            for (end, kernel) in waits.and_then(|waits| ended.map(|()| waits))? {
                call!(cuGraphAddDependencies_v2(self.graph, &end, &kernel, ptr::null(), 1))?;
            }
        }
        Ok(())
    }

    /// Puts each average after the kernel and the average before it. Gives the edges from the end
    /// of an average to a kernel that awaits it.
    fn capture(
        &self,
        communicator: &Watched,
        side: StreamId,
        dispatches: &[Dispatch],
    ) -> Result<Vec<(Handle, Handle)>> {
        let (mut averaged, mut last_kernel, mut waits) = (Vec::new(), None, Vec::new());
        for (dispatch, &node) in dispatches.iter().zip(&self.nodes) {
            let Some((first, count)) = dispatch.average else {
                waits.extend(averaged.iter().filter(|_| dispatch.awaits).map(|&end| (end, node)));
                last_kernel = Some(node);
                continue;
            };
            averaged.extend(last_kernel);
            let (stream, set) = (side.0 as _, sys::STREAM_SET_CAPTURE_DEPENDENCIES);
            let (mut status, mut ends, mut length) = (0, ptr::null(), 0);
            // SAFETY: the average is only recorded, and whoever replays it vouches for the memory.
            // The driver's list of nodes is copied before the stream is used again.
            unsafe {
                call!(cuStreamUpdateCaptureDependencies_v2(
                    stream,
                    averaged.as_ptr(),
                    ptr::null(),
                    averaged.len(),
                    set
                ))?;
                communicator.average(side, first, count)?;
                let (id, graph, edges) = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
                call!(cuStreamGetCaptureInfo_v3(
                    stream,
                    &mut status,
                    id,
                    graph,
                    &mut ends,
                    edges,
                    &mut length
                ))?;
                let ends = (0..length).map(|place| *ends.add(place));
                averaged = ends.filter(|&end| Some(end) != last_kernel).collect();
            }
        }
        Ok(waits)
    }
}

impl Graph for Chain {
    fn update(&mut self, index: usize, dispatch: &Dispatch) -> Result<()> {
        self.context.enter()?;
        let mut parameter = parameter(dispatch);
        let (node, description) = (self.nodes[index], describe(dispatch, &mut parameter));
        // SAFETY: the node is in the graph that the executable was made from.
        unsafe { call!(cuGraphExecKernelNodeSetParams_v2(self.executable, node, &description)) }
    }

    unsafe fn replay(&mut self, stream: StreamId) -> Result<()> {
        self.context.enter()?;
        // SAFETY: the caller vouches for the launches.
        let launch = || unsafe { call!(cuGraphLaunch(self.executable, stream.0 as _)) };
        match &self.communicator {
            Some(communicator) => communicator.launch(stream, launch),
            None => launch(),
        }
    }
}

impl Drop for Chain {
    fn drop(&mut self) {
        let _ = self.context.enter();
        // SAFETY: the handles are this chain's. A replay in flight is allowed to finish.
        unsafe {
            if !self.executable.is_null() {
                let _ = call!(cuGraphExecDestroy(self.executable));
            }
            let _ = call!(cuGraphDestroy(self.graph));
        }
    }
}

fn describe(dispatch: &Dispatch, parameter: &mut *mut c_void) -> KernelNode {
    KernelNode {
        function: dispatch.function.0 as _,
        grid: [dispatch.blocks, 1, 1],
        block: [dispatch.threads, 1, 1],
        shared_bytes: dispatch.shared_bytes,
        parameters: parameter,
        unused: [ptr::null_mut(); 3],
    }
}
