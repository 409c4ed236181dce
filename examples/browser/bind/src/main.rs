//! `wasm-bindgen --target web WASM --out-dir FOLDER`, at the version that the lock file needs.

fn main() -> anyhow::Result<()> {
    let [_, wasm, folder] = &Vec::from_iter(std::env::args_os())[..] else {
        anyhow::bail!("usage: bind WASM FOLDER");
    };
    let mut bindgen = wasm_bindgen_cli_support::Bindgen::new();
    bindgen.input_path(wasm).web(true)?.omit_default_module_path(false).generate(folder)
}
