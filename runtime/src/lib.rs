//! tensorweld-runtime
