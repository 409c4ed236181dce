//! tensorweld-nvrtc
