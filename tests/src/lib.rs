//! tensorweld-tests
