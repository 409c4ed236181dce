//! Tensors that outlive a call.

use crate::autodiff::Presence;
use crate::graph::Op;
use crate::record::{Outcome, Problem, attempt, emit, mistake, try_attempt, with};
use crate::scalar::GOLDEN_GAMMA;
use crate::{DType, Dim, Expr, Quantization, QuantizedParts, Role, Shape, Site, Tensor, eager};

/// A weight: state that is trained unless it is frozen.
///
/// Copies are the same parameter, which is how weights are tied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Param(pub(crate) Slot);

/// State that gets no gradient, such as an optimizer's moments or a cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Buffer(Slot);

/// A [`Param`] or a [`Buffer`], to the recorder: its number, and that recorder's `home`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Slot(pub(crate) usize, pub(crate) u32);

impl std::fmt::Debug for Slot {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_tuple("Slot").field(&self.0).finish()
    }
}

#[derive(Clone)]
pub(crate) struct SlotData {
    pub dtype: DType,
    pub shape: Vec<Expr>,
    pub site: Site,
    pub role: Option<Role>,
    pub paths: Vec<String>,
    /// What a state file calls it, if not by its paths.
    pub keys: Vec<String>,
    /// See [`Buffer::optional`].
    pub is_optional: bool,
    /// See [`Slot::await_checkpoint`].
    pub is_blank: bool,
    /// Some entry point reads or writes it.
    pub is_used: bool,
    pub is_param: bool,
    pub frozen: bool,
    /// For a quantised parameter, the slots of its parts, which are stored instead.
    pub packed: Option<(Quantization, QuantizedParts<Slot>)>,
    /// Where a whole model was quantised, but not this weight of more than two axes.
    pub left_unquantised: Option<Site>,
    /// An optimizer has asked for its gradient, and some entry point has had one.
    pub wants_gradient: bool,
    pub has_gradient: bool,
    /// Where its gradient has come from in the graph being recorded.
    pub presence: Presence,
    /// Its value at this point of the graph being recorded.
    pub value: Option<Tensor>,
    pub written: bool,
    /// Every value it has had in that graph.
    pub snapshots: Vec<Tensor>,
}

impl SlotData {
    fn new(dtype: DType, shape: Vec<Expr>, site: Site) -> SlotData {
        SlotData {
            dtype,
            shape,
            site,
            role: None,
            paths: Vec::new(),
            keys: Vec::new(),
            is_optional: false,
            is_blank: false,
            is_used: false,
            is_param: false,
            frozen: false,
            packed: None,
            left_unquantised: None,
            wants_gradient: false,
            has_gradient: false,
            presence: Presence::Unknown,
            value: None,
            written: false,
            snapshots: Vec::new(),
        }
    }

    pub fn name(&self) -> &str {
        self.paths.first().map_or("the state", String::as_str)
    }

    pub fn is_trained(&self) -> bool {
        self.is_param && !self.frozen
    }

    pub fn is_dropped(&self) -> bool {
        self.is_optional && !self.is_used
    }

    pub fn forget_values(&mut self) {
        (self.value, self.written, self.presence) = (None, false, Presence::Unknown);
        self.snapshots.clear();
    }
}

impl Slot {
    const POISON: Slot = Slot(usize::MAX, 0);

    fn new(operation: &'static str, value: Tensor, is_param: bool) -> Slot {
        let made = try_attempt(operation, || {
            only_in_init()?;
            let (dtype, shape) = value.layout()?;
            if shape.iter().any(|size| size.as_const().is_none()) {
                return Err(mistake(format!("state cannot have the run-time shape {shape:?}"))
                    .help("size it for the most it will hold, as in `T.bound()`"));
            }
            if is_param && !dtype.is_float() {
                return Err(
                    mistake(format!("a parameter cannot be {dtype}")).help("use a `Buffer`")
                );
            }
            let slot = with(|recorder| {
                recorder
                    .slots
                    .push(SlotData { is_param, ..SlotData::new(dtype, shape, recorder.site) });
                Slot(recorder.slots.len() - 1, recorder.home())
            });
            slot.hold(value)?;
            Ok(slot)
        });
        made.unwrap_or(Slot::POISON)
    }

    pub(crate) fn edit<T>(self, action: impl FnOnce(&mut SlotData) -> T) -> Outcome<T> {
        with(|recorder| {
            assert!(
                recorder.eager.is_none() || self.1 == recorder.home(),
                "this parameter or buffer was made on another thread\nhelp: make it where it is used"
            );
            recorder.slots.get_mut(self.0).map(action).ok_or(Problem::Poisoned)
        })
    }

    /// Makes `value` what reads see. Gradients stop there rather than flow into the update.
    fn hold(self, value: Tensor) -> Outcome {
        let value = value.detach();
        value.id()?;
        let (is_entry, is_eager) =
            with(|recorder| (!recorder.initialising, recorder.eager.is_some()));
        self.edit(|slot| {
            slot.is_used |= is_entry;
            slot.value = Some(value);
            slot.snapshots.extend((!is_eager).then_some(value));
        })?;
        with(|recorder| recorder.eager.as_mut().map(|eager| eager.note_snapshot(value, self)));
        Ok(value)
    }

    fn get(self) -> Tensor {
        attempt("get", || match self.edit(|slot| (slot.value, slot.dtype, slot.shape.clone()))? {
            (Some(value), ..) => Ok(value),
            (None, dtype, shape) => self.hold(match self.edit(|slot| slot.packed)? {
                Some((how, parts)) => how.unpack(parts.map(Slot::get), &shape).to_dtype(dtype),
                None => {
                    eager::held(self).unwrap_or_else(|| emit(Op::Read(self.0), &[], dtype, &shape))
                }
            }),
        })
    }

    fn set(self, value: Tensor) {
        try_attempt("set", || {
            let slot = self.edit(|slot| slot.clone())?;
            if with(|recorder| recorder.turn.is_some()) {
                return Err(mistake("state cannot change inside a `scan` or a `checkpoint`")
                    .help("return the value, and `set` it afterwards"));
            }
            if slot.packed.is_some() {
                return Err(mistake("a quantised parameter cannot change"));
            }
            let (dtype, shape) = value.layout()?;
            if shape != slot.shape {
                return Err(mistake(format!(
                    "`{}` is {:?} but the value is {shape:?}",
                    slot.name(),
                    slot.shape
                )));
            }
            if dtype != slot.dtype && !(dtype.is_float() && slot.dtype.is_float()) {
                return Err(mistake(format!(
                    "`{}` is {} but the value is {dtype}",
                    slot.name(),
                    slot.dtype
                ))
                .help("convert it with `to_dtype`"));
            }
            let value = value.to_dtype(slot.dtype);
            let value = self.hold(match with(|recorder| recorder.guard) {
                Some(guard) => guard.where_cond(value, self.get()),
                None => value,
            })?;
            with(|recorder| {
                if let Some(eager) = &mut recorder.eager {
                    eager.note_write(value, self);
                    // No call ends here, so the step that uses a gradient is what ends its presence.
                    recorder.slots[self.0].presence = Presence::Unknown;
                }
            });
            self.edit(|slot| slot.written = true)
        });
    }

    /// Says that its first value means nothing, so that a model must load or set it before using it.
    pub fn await_checkpoint(self) {
        let _ = self.edit(|slot| slot.is_blank = true);
    }

    fn convert(self, dtype: DType) {
        try_attempt("to_dtype", || {
            only_in_init()?;
            if !dtype.is_float() {
                return Err(mistake(format!("state cannot be converted to {dtype}"))
                    .help("choose a floating type"));
            }
            if self.edit(|slot| slot.dtype.is_float() && !slot.is_optional)? {
                self.hold(self.get().to_dtype(dtype))?;
                self.edit(|slot| slot.dtype = dtype)?;
            }
            Ok(())
        });
    }
}

fn only_in_init() -> Outcome<()> {
    if with(|recorder| recorder.initialising) {
        Ok(())
    } else {
        Err(mistake("state is made and configured only in `#[init]`"))
    }
}

macro_rules! state_methods {
    ($($kind:ident)*) => {$(
        impl $kind {
            /// The current value: a snapshot that a later [`set`](Self::set) does not change.
            pub fn get(self) -> Tensor {
                self.0.get()
            }

            /// Replaces the value with one of the same shape, converting between floating types.
            pub fn set(self, value: Tensor) {
                self.0.set(value);
                let _ = only_in_init().and_then(|()| self.0.edit(|slot| slot.is_blank = false));
            }

            /// The size of each axis.
            pub fn shape(self) -> Vec<Dim> {
                self.0.edit(|slot| slot.shape.iter().map(|&size| size.into()).collect()).unwrap_or_default()
            }

            /// The type of its elements.
            pub fn dtype(self) -> DType {
                self.0.edit(|slot| slot.dtype).unwrap_or(DType::F32)
            }

            /// Stores it as another floating type; integer state is left alone. Only in `#[init]`.
            pub fn to_dtype(self, dtype: DType) -> Self {
                self.0.convert(dtype);
                self
            }

            #[doc(hidden)]
            pub fn slot(self) -> Slot {
                self.0
            }
        }
    )*};
}

state_methods!(Param Buffer);

impl Param {
    /// A parameter that starts as `value`. Only in `#[init]`.
    pub fn new(value: Tensor) -> Param {
        Param(Slot::new("Param::new", value, true))
    }

    /// Excludes it from training. Only in `#[init]`.
    pub fn freeze(self) -> Param {
        try_attempt("freeze", || {
            only_in_init().and_then(|()| self.0.edit(|slot| slot.frozen = true))
        });
        self
    }

    /// Freezes this matrix and stores it in fewer bits, unless that has been done. Only in `#[init]`.
    ///
    /// [`get`](Self::get) still gives floats: a product widens the elements as it
    /// reads them. `load` quantises a file's floats, and `save` writes the codes and, under
    /// `name.scale`, the scales. Some formats also have a `name.high` and a `name.factor`.
    pub fn quantize(self, quantization: Quantization) -> Param {
        try_attempt("quantize", || {
            only_in_init()?;
            if self.0.edit(|slot| slot.packed.is_some())? {
                return Ok(());
            }
            let slots = quantization.pack(self.get())?.map(|part| Buffer::new(part).0);
            if self.0.edit(|slot| slot.is_blank)? {
                slots.list().into_iter().for_each(Slot::await_checkpoint);
            }
            self.0.edit(|slot| {
                (slot.packed, slot.is_param, slot.frozen) =
                    (Some((quantization, slots)), false, true);
                slot.forget_values();
            })
        });
        self
    }

    /// What quantising a whole model does to each parameter.
    #[doc(hidden)]
    pub fn quantize_if_matrix(self, quantization: Quantization) {
        let shape = self.shape();
        if shape.len() == 2 {
            self.quantize(quantization);
        } else if shape.iter().filter(|size| size.bound() > 1).count() > 1 {
            let site = with(|recorder| recorder.site);
            let _ = self.0.edit(|slot| slot.left_unquantised = Some(site));
        }
    }

    /// Whether it is excluded from training.
    pub fn is_frozen(self) -> bool {
        self.0.edit(|slot| slot.frozen).unwrap_or(false)
    }
}

impl Buffer {
    /// A buffer that starts as `value`. Only in `#[init]`.
    pub fn new(value: Tensor) -> Buffer {
        Buffer(Slot::new("Buffer::new", value, false))
    }

    /// Zeros that files of earlier releases lack, and that take no room if no entry point uses them.
    /// They keep their type when the rest of the state is converted.
    #[doc(hidden)]
    pub fn optional(shape: impl Into<Shape>, dtype: DType) -> Buffer {
        let buffer = Buffer::new(Tensor::zeros(shape).to_dtype(dtype));
        let _ = buffer.0.edit(|slot| slot.is_optional = true);
        buffer
    }
}

/// The key of the random numbers that are drawn here. Each turn of a loop has its own.
pub(crate) fn random_key() -> Tensor {
    /// More than the calls that a model will ever get.
    const TURN: i64 = 1 << 44;
    let turn = with(|recorder| recorder.turn.take());
    let key = key_of_call();
    with(|recorder| recorder.turn = turn);
    turn.map_or(key, |turn| key + turn * TURN)
}

/// `#[init]` has draw zero, whenever it runs.
fn key_of_call() -> Tensor {
    if let Some(key) = with(|recorder| recorder.eager.as_ref().map(|eager| eager.random_key())) {
        return Tensor::full((), key);
    }
    if let Some(key) = with(|recorder| recorder.random_key) {
        return key;
    }
    let ([seed, draws], initialising) = with(|recorder| {
        let slots = recorder.random_slots.unwrap_or_else(|| {
            [(Role::Seed, "random.seed"), (Role::Draws, "random.draws")].map(|(role, name)| {
                let blank = SlotData::new(DType::I64, Vec::new(), recorder.site);
                recorder.slots.push(SlotData {
                    role: Some(role),
                    paths: vec![name.into()],
                    ..blank
                });
                recorder.slots.len() - 1
            })
        });
        recorder.random_slots = Some(slots);
        (slots.map(|slot| Slot(slot, 0)), recorder.initialising)
    });
    let mut key = seed.get() * (GOLDEN_GAMMA as i64);
    if !initialising {
        // The whole call draws with this key, not only a guarded part of it.
        let guard = with(|recorder| recorder.guard.take());
        draws.set(draws.get() + 1);
        with(|recorder| recorder.guard = guard);
        key += draws.get();
    }
    with(|recorder| recorder.random_key = Some(key));
    key
}
