//! tensorweld-ir
