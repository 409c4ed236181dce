//! tensorweld-macros
