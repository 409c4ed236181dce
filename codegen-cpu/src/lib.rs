//! tensorweld-codegen-cpu
