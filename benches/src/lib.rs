//! tensorweld-benches
