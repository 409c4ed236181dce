//! Global names, calls and method dispatch.

use std::rc::Rc;
use std::sync::Arc;

use super::infer::Ty;
use super::library::{self, Native};
use super::place::Place;
use super::resolve::{Definition, Owner, Via};
use super::value::Value;
use super::{Evaluator, Exit, Flow, Frame, MAX_DEPTH, fail};
use crate::ast::{Adt, Code, Const, Function, Item, Name, Path};
use crate::error::{with_help, with_suggestion};

pub enum Callable {
    /// A function, and the type that `Self` means in it.
    Function(Arc<Function>, Option<Owner>),
    Closure {
        code: Arc<Code>,
        frame: Frame,
        moves: bool,
    },
    /// A tuple struct or a tuple variant.
    Constructor(Arc<Adt>, usize),
    /// A derived `default`.
    Default(Arc<Adt>),
    /// A method used as a function, like `Tensor::relu`.
    Method(Name, Via),
    /// `Type::from`, for a type that has an `impl` of `From`.
    Conversion(Owner),
    Native(Native),
}

impl From<Callable> for Value {
    fn from(callable: Callable) -> Self {
        Self::Callable(Rc::new(callable))
    }
}

impl Evaluator<'_> {
    pub(super) fn resolve(&self, path: &Path) -> Flow<Definition> {
        self.resolver.path(self.frame.module, self.frame.this.as_ref(), &path.segments)
    }

    /// As [`Self::resolve`], but `Self::name` and `T::name` are a trait's if the type is abstract.
    fn resolve_by_bounds(&self, path: &Path) -> Flow<Definition> {
        let (Via::Trait(own), [ty, name]) = (self.types.via(path.loc), &path.segments[..]) else {
            return self.resolve(path);
        };
        if let Some(this) = self.frame.this.as_ref().filter(|_| &**ty == "Self")
            && let Some(item) = self.resolver.member(this, name, &Via::Trait(own.clone()), &[])?
        {
            return Ok(Definition::Associated(item.clone(), this.clone()));
        }
        match own.item(name) {
            Some(Item::Function(method)) if method.takes_self => {
                Ok(Definition::OfTrait(own, name.clone()))
            }
            _ => self.resolve(path),
        }
    }

    /// The value of a path that is not a variable.
    pub(super) fn global(&mut self, path: &Path) -> Flow<Value> {
        let (item, owner) = match self.resolve_by_bounds(path)? {
            Definition::Item(item) => (item, None),
            Definition::Associated(item, owner) => (item, Some(owner)),
            Definition::Variant(adt, index) => return self.constructor(adt, index),
            Definition::Derived(adt, name) => return self.derived(adt, name),
            Definition::BuiltIn(segments) => return self.built_in(&segments, path),
            Definition::Conversion(owner) => return Ok(Callable::Conversion(owner).into()),
            Definition::OfTrait(own, name) => {
                return Ok(Callable::Method(name, Via::Trait(own)).into());
            }
            Definition::Module(_) => fail!("`{path}` is a module, not a value"),
        };
        match item {
            Item::Function(function) => Ok(Callable::Function(function, owner).into()),
            Item::Const(constant) => self.constant(&constant, owner),
            Item::Adt(adt) if adt.variants.len() == 1 => self.constructor(adt, 0),
            _ => fail!("`{path}` is a type, not a value"),
        }
    }

    fn constructor(&mut self, adt: Arc<Adt>, index: usize) -> Flow<Value> {
        match adt.variants[index].fields.as_slice() {
            [] => self.instantiate(&adt, index, Vec::new()),
            _ => Ok(Callable::Constructor(adt, index).into()),
        }
    }

    fn derived(&self, adt: Arc<Adt>, name: Name) -> Flow<Value> {
        if &*name == "default" {
            return Ok(Callable::Default(adt).into());
        }
        if library::common_methods().any(|(known, _)| **known == *name) {
            return Ok(Callable::Method(name, Via::Type).into());
        }
        let message = format!("`{}` has no `{name}`", adt.name);
        let owner = Owner::Adt(adt.clone());
        let variants = adt.variants.iter().map(|variant| &*variant.name);
        let known = self.resolver.member_names(&owner).chain(variants);
        Err(with_suggestion(message, &name, known).into())
    }

    fn built_in(&self, segments: &[Name], written: &Path) -> Flow<Value> {
        let (owner, name) = library::split(segments);
        if let Some(value) = library::constant(segments) {
            return Ok(value);
        }
        if let Some((_, native)) = library::functions(owner).find(|(known, _)| *known == name) {
            return Ok(Callable::Native(*native).into());
        }
        if library::methods(owner).any(|(known, _)| *known == name) {
            return Ok(Callable::Method(name.into(), Via::Type).into());
        }

        let message = format!("cannot find `{written}` in this model or its libraries");
        if owner.is_empty() {
            let locals = self.frame.locals.iter().map(|(name, _)| name);
            let items = self.program.modules[self.frame.module.0].items.keys();
            return Err(with_suggestion(message, name, locals.chain(items).map(|n| &**n)).into());
        }
        if (owner, name) == ("Tensor", "from_slice") {
            let message = "`from_slice` is for tensors outside a model";
            return Err(with_help(message, "write `Tensor::from_values(..).reshape(..)`").into());
        }
        if library::functions(owner).next().is_some() {
            return Err(
                with_suggestion(message, name, library::functions(owner).map(|f| f.0)).into()
            );
        }
        let help = "a model sees the prelude and the `#[model]` modules that it imports with \
                    `use`; in place of a type parameter's function, pass a closure";
        Err(with_help(message, help).into())
    }

    fn constant(&mut self, constant: &Arc<Const>, owner: Option<Owner>) -> Flow<Value> {
        // A trait's default may differ with `Self`.
        let key = owner.is_none().then_some(Arc::as_ptr(constant));
        match key.and_then(|key| self.constants.get(&key)) {
            Some(Value::Failed) => return Err(Exit::Reported),
            Some(value) => return Ok(value.clone()),
            None => {}
        }
        self.types.infer_constant(&self.resolver, constant);
        let frame = Frame { module: constant.context.module, this: owner, locals: Vec::new() };
        let result = self.enter(frame, |this| {
            let value = this.eval(&constant.value)?;
            let value = this.coerce(value, &constant.ty);
            this.locate(value, constant.value.loc)
        });
        let result = result.map(|value| match value {
            Value::Dim(dim) if key.is_some() && !constant.is_local => {
                Value::Dim(dim.named(constant.name.to_string().leak()))
            }
            value => value,
        });
        let remembered = result.as_ref().map_or(Value::Failed, Value::clone);
        self.constants.extend(key.map(|key| (key, remembered)));
        result
    }

    pub(super) fn call(&mut self, callee: &Value, mut arguments: Vec<Value>) -> Flow<Value> {
        let callable = match callee.clone().load() {
            Value::Callable(callable) => callable,
            other => return other.mismatch("a function"),
        };
        match &*callable {
            Callable::Function(function, owner) => self.apply(function, owner.clone(), arguments),
            Callable::Closure { code, frame, .. } => {
                self.run("the closure", code, frame.clone(), arguments)
            }
            Callable::Constructor(adt, index) => self.instantiate(adt, *index, arguments),
            Callable::Default(adt) => self.default_of_adt(adt),
            Callable::Method(name, via) => {
                if arguments.is_empty() {
                    fail!("a model cannot tell which `{name}` this is\nhelp: name the type");
                }
                let receiver = Place::new(arguments.remove(0));
                self.result_type = Ty::Unknown;
                self.call_method(receiver, name, via, arguments)
            }
            Callable::Conversion(target) => match <[Value; 1]>::try_from(arguments) {
                Ok([value]) => self.convert_to(value.load(), target),
                Err(_) => fail!("wrong number of arguments for `from`"),
            },
            Callable::Native(native) => self.call_native(*native, arguments),
        }
    }

    /// Calls the method that overloads an operator.
    pub(super) fn call_operator(
        &mut self,
        left: Place,
        name: &str,
        right: Vec<Value>,
    ) -> Flow<Value> {
        self.call_method(left, name, &Via::Standard, right)
    }

    pub(super) fn call_method(
        &mut self,
        receiver: Place,
        name: &str,
        via: &Via,
        mut arguments: Vec<Value>,
    ) -> Flow<Value> {
        let owner = Owner::of(&receiver.get().load());
        arguments.insert(0, Value::Ref(receiver.clone()));
        if let Some(Item::Function(method)) =
            self.resolver.member(&owner, name, via, &arguments)?.cloned()
        {
            let receiver = receiver.follow();
            arguments[0] = if method.mutates_self { Value::Ref(receiver) } else { receiver.get() };
            return self.apply(&method, Some(owner), arguments);
        }
        let type_name = if let Owner::BuiltIn(name) = &owner { name } else { "" };
        let mut natives = library::methods(type_name).chain(library::common_methods());
        match natives.find(|(known, _)| *known == name) {
            Some((_, native)) => self.call_native(*native, arguments),
            None => Err(self.no_such_method(&owner, name).into()),
        }
    }

    fn no_such_method(&self, owner: &Owner, name: &str) -> String {
        let type_name = owner.name();
        if &**type_name == "Default::default()" {
            let help = "name the type, as in `Config::default()`";
            return with_help(format_args!("a model cannot tell which `{name}` this is"), help);
        }
        if &**type_name == "Tensor" && matches!(name, "item" | "to_vec") {
            let message = "a tensor in a model has no values while the model is built";
            return with_help(message, "return it or `tap` it, and read it on the host");
        }
        let natives = library::methods(type_name).chain(library::common_methods());
        let known = natives.map(|(name, _)| *name).chain(self.resolver.member_names(owner));
        with_suggestion(format!("`{type_name}` has no method `{name}` in a model"), name, known)
    }

    fn call_native(&mut self, native: Native, arguments: Vec<Value>) -> Flow<Value> {
        self.recording(|this| native(this, arguments))
    }

    pub(super) fn apply(
        &mut self,
        function: &Function,
        this: Option<Owner>,
        arguments: Vec<Value>,
    ) -> Flow<Value> {
        self.types.infer_function(&self.resolver, function);
        let frame = Frame { module: function.context.module, this, locals: Vec::new() };
        self.run(&format!("`{}`", function.name), &function.code, frame, arguments)
    }

    fn run(&mut self, what: &str, code: &Code, frame: Frame, arguments: Vec<Value>) -> Flow<Value> {
        if arguments.len() != code.parameters.len() {
            fail!("wrong number of arguments for {what}");
        }
        self.enter(frame, |this| {
            for ((pattern, ty), argument) in code.parameters.iter().zip(arguments) {
                let argument = this.coerce(argument, ty)?;
                this.destructure(pattern, argument)?;
            }
            let result = match this.eval(&code.body) {
                Err(Exit::Return(value)) => *value,
                Err(Exit::Break(..) | Exit::Continue(_)) => fail!("{what} has no loop to leave"),
                result => result?,
            };
            this.coerce(result, &code.output)
        })
    }

    /// Runs `body` with other variables and names in scope.
    pub(super) fn enter<T>(
        &mut self,
        frame: Frame,
        body: impl FnOnce(&mut Self) -> Flow<T>,
    ) -> Flow<T> {
        if self.depth == MAX_DEPTH {
            let message = format!("calls are nested more than {MAX_DEPTH} deep");
            self.report(with_help(message, "recursion must end while the model builds"));
            return Err(Exit::Fatal);
        }
        let (caller, location) = (std::mem::replace(&mut self.frame, frame), self.location);
        self.depth += 1;
        let result = body(self);
        self.depth -= 1;
        (self.frame, self.location) = (caller, location);
        result
    }
}
