//! CUDA graphs. They are built node by node, because capturing a stream would also capture what
//! other threads queue on it meanwhile, such as the read of a result.

use std::ffi::c_void;
use std::ptr;

use cudarc::driver::sys;

use super::library::call;
use super::{Context, Nvidia, cluster, parameter};
use crate::Result;
use crate::cuda::driver::{Dispatch, Driver, Graph, StreamId};

/// `CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC` and `CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC`.
const EARLY: sys::CUgraphEdgeData =
    sys::CUgraphEdgeData { from_port: 1, to_port: 0, type_: 1, reserved: [0; 5] };

/// Kernels that each depend on the one before, and beside them a chain of averages.
pub(super) struct Chain {
    context: Context,
    /// Kept because an update names one of its nodes.
    graph: sys::CUgraph,
    /// For each launch; null for an average.
    nodes: Vec<sys::CUgraphNode>,
    last_kernel: Option<sys::CUgraphNode>,
    /// The nodes with which the latest average ends.
    averaged: Vec<sys::CUgraphNode>,
    executable: sys::CUgraphExec,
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
            last_kernel: None,
            averaged: Vec::new(),
            executable: ptr::null_mut(),
        };
        for dispatch in dispatches {
            let Some((first, count)) = dispatch.average else {
                chain.push(dispatch)?;
                continue;
            };
            let (communicator, side) = (gpu.communicator(stream)?, gpu.create_stream()?);
            // SAFETY: this is only recorded, and whoever replays it vouches for the memory.
            let added = chain.capture(side, || unsafe { communicator.average(side, first, count) });
            gpu.destroy_stream(side);
            added?;
        }
        // SAFETY: the graph is live.
        unsafe { call!(cuGraphInstantiateWithFlags(&mut chain.executable, graph, 0)) }?;
        Ok(chain)
    }

    fn push(&mut self, dispatch: &Dispatch) -> Result<()> {
        let (mut node, mut parameter) = (ptr::null_mut(), parameter(dispatch));
        let description = describe(dispatch, &mut parameter);
        // SAFETY: the graph and its nodes are live, and the driver copies what it is pointed to.
        unsafe {
            call!(cuGraphAddKernelNode_v2(&mut node, self.graph, ptr::null(), 0, &description))?;
            if let Some(attribute) = cluster(dispatch) {
                call!(cuGraphKernelNodeSetAttribute(node, attribute.id, &attribute.value))?;
            }
            if let Some(previous) = &self.last_kernel {
                let edge = if dispatch.early { &EARLY } else { ptr::null() };
                call!(cuGraphAddDependencies_v2(self.graph, previous, &node, edge, 1))?;
            }
            for end in self.averaged.iter().filter(|_| dispatch.awaits) {
                call!(cuGraphAddDependencies_v2(self.graph, end, &node, ptr::null(), 1))?;
            }
        }
        self.nodes.push(node);
        self.last_kernel = Some(node);
        Ok(())
    }

    /// Adds what `queue` puts on `side`, a stream that nothing else knows, after the latest kernel
    /// and the latest average. NCCL has no other way into a graph.
    fn capture(&mut self, side: StreamId, queue: impl FnOnce() -> Result<()>) -> Result<()> {
        let (stream, mode) =
            (side.0 as _, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED);
        let before: Vec<_> = self.averaged.iter().copied().chain(self.last_kernel).collect();
        let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let (mut ends, mut count, mut graph) = (ptr::null(), 0, ptr::null_mut());
        // SAFETY: the handles are live, the pointers are to locals, and the driver's list of nodes
        // is copied before the stream is used again.
        unsafe {
            let (nodes, edges) = (before.as_ptr(), ptr::null());
            call!(cuStreamBeginCaptureToGraph(
                stream,
                self.graph,
                nodes,
                edges,
                before.len(),
                mode
            ))?;
            let queued = queue().and_then(|()| {
                let (id, edges) = (ptr::null_mut(), ptr::null_mut());
                call!(cuStreamGetCaptureInfo_v3(
                    stream,
                    &mut status,
                    id,
                    &mut graph,
                    &mut ends,
                    edges,
                    &mut count
                ))
            });
            let ends = (0..count).map(|place| *ends.add(place));
            self.averaged = ends.filter(|&node| Some(node) != self.last_kernel).collect();
            queued.and(call!(cuStreamEndCapture(stream, &mut graph)))?;
        }
        self.nodes.push(ptr::null_mut());
        Ok(())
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
        unsafe { call!(cuGraphLaunch(self.executable, stream.0 as _)) }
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

fn describe(dispatch: &Dispatch, parameter: &mut *mut c_void) -> sys::CUDA_KERNEL_NODE_PARAMS {
    sys::CUDA_KERNEL_NODE_PARAMS {
        func: dispatch.function.0 as _,
        gridDimX: dispatch.blocks,
        gridDimY: 1,
        gridDimZ: 1,
        blockDimX: dispatch.threads,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: dispatch.shared_bytes,
        kernelParams: parameter,
        extra: ptr::null_mut(),
        kern: ptr::null_mut(),
        ctx: ptr::null_mut(),
    }
}
