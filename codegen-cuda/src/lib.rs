//! tensorweld-codegen-cuda
