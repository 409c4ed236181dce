//! Filling in a routine's launches for one frame.

use tensorweld_ir::plan::{Argument, Exchange, Location, Repeat, Routine, TensorMap};

use super::code::Step;
use super::driver::{Dispatch, Driver, Tiling};
use crate::backend::Frame;
use crate::{Error, Result};

const MOST_BLOCKS: i64 = i32::MAX as i64;
const TENSOR_MAP_ALIGNMENT: usize = 64;

/// A step's place in its routine, and the turn of the loop that it is in.
pub(super) type Origin = (usize, i64);

/// The launches that have any blocks, and where each comes from.
pub(super) fn dispatches(
    driver: &dyn Driver,
    routine: &Routine<Step>,
    frame: &Frame,
) -> Result<(Vec<Dispatch>, Vec<Origin>)> {
    let (mut dispatches, mut places) = (Vec::new(), Vec::new());
    for (place, turn) in routine.unrolled(|count| frame.sizes.eval(count)) {
        let step = &routine.steps[place];
        if let Some(mut dispatch) = step.dispatch(driver, &Frame { turn, ..*frame })? {
            // What a kernel does before its wait is safe only after its planned predecessor.
            let follows = |&(last, _): &Origin| {
                let turns = |own: &Repeat| own.steps == (place..last + 1);
                (last + 1 == place || routine.repeats.iter().any(turns))
                    && !matches!(routine.steps[last].launch.exchange, Exchange::Average(_))
            };
            dispatch.early = step.launch.dependent
                && step.launch.exchange == Exchange::None
                && places.last().is_some_and(follows);
            dispatches.push(dispatch);
            places.push((place, turn));
        }
    }
    Ok((dispatches, places))
}

impl Step {
    /// A launch that waits for the one before it, unless it would have no blocks.
    pub fn dispatch(&self, driver: &dyn Driver, frame: &Frame) -> Result<Option<Dispatch>> {
        let blocks = frame.sizes.eval(self.launch.blocks);
        if blocks > MOST_BLOCKS {
            return Err(self.blame(Error::input(format!("{blocks} blocks are too many for a GPU"))));
        } else if blocks <= 0 {
            return Ok(None);
        }
        Ok(Some(Dispatch {
            function: self.function,
            blocks: blocks as u32,
            threads: self.launch.threads,
            shared_bytes: self.launch.shared_bytes,
            cluster: self.launch.cluster,
            early: false,
            parameter: self.parameter(driver, frame)?,
            average: match (self.launch.exchange, self.launch.arguments.first()) {
                (Exchange::Average(count), Some(&Argument::Pointer(at))) => {
                    Some((frame.address(at), frame.sizes.count(count)))
                }
                _ => None,
            },
            awaits: self.launch.exchange == Exchange::Awaits,
        }))
    }

    /// The arguments, laid out as C lays out a struct of them.
    pub fn parameter(&self, driver: &dyn Driver, frame: &Frame) -> Result<Vec<u8>> {
        let (mut bytes, mut alignment) = (Vec::new(), 1);
        let mut push = |field: &[u8], aligned: usize| {
            bytes.resize(bytes.len().next_multiple_of(aligned), 0);
            bytes.extend_from_slice(field);
            alignment = aligned.max(alignment);
        };
        for argument in &self.launch.arguments {
            match argument {
                Argument::Pointer(at) => push(&(frame.address(*at) as u64).to_ne_bytes(), 8),
                Argument::Fault => push(&(frame.fault as u64).to_ne_bytes(), 8),
                Argument::Integer(value) => push(&frame.sizes.eval(*value).to_ne_bytes(), 8),
                Argument::TensorMap(map) => {
                    let map = driver.tensor_map(&tiling(map, frame)).map_err(|e| self.blame(e))?;
                    push(&map, TENSOR_MAP_ALIGNMENT);
                }
            }
        }
        bytes.resize(bytes.len().max(1).next_multiple_of(alignment), 0);
        Ok(bytes)
    }

    /// Whether it is given an input or a result, whose addresses change from call to call.
    pub fn touches_arguments(&self) -> bool {
        self.launch.arguments.iter().any(|argument| match argument {
            Argument::Pointer(location) | Argument::TensorMap(TensorMap { location, .. }) => {
                matches!(location, Location::Input(_) | Location::Output(_))
            }
            Argument::Fault | Argument::Integer(_) => false,
        })
    }

    pub fn blame(&self, error: Error) -> Error {
        error.during(format_args!("kernel `{}`", self.launch.function))
    }
}

fn tiling<'a>(map: &'a TensorMap, frame: &Frame) -> Tiling<'a> {
    // The driver refuses an empty tensor, of which a kernel reads nothing anyway.
    let at_least = |least: usize| move |&value| frame.sizes.count(value).max(least) as u64;
    Tiling {
        address: frame.address(map.location) + frame.sizes.count(map.offset_bytes),
        dtype: map.dtype,
        sizes: map.sizes.iter().map(at_least(1)).collect(),
        stride_bytes: map.stride_bytes.iter().map(at_least(16)).collect(),
        tile: &map.tile,
        swizzle_bytes: map.swizzle_bytes,
    }
}
