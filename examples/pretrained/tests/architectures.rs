//! Published ViT, RoBERTa and T5 checkpoints against what `references.py` recorded. They take minutes to
//! build and 1.4 GB to download, so they are run only on request:
//!
//! ```text
//! cargo test -p tensorweld-pretrained --features parity --test architectures
//! ```

use serde_json::{Value, from_value, json};
use tensorweld::models::mappings;
use tensorweld::{Builder, Device, Mapping, model};
use tensorweld_pretrained::{Result, Source, assert_matches, reference};

fn load<M>(builder: Builder<M>, name: &str, config: &str, mapping: Mapping) -> Result<M> {
    let source = Source::new(name);
    source.check_config(config)?;
    Ok(builder.checkpoint_with(source.weights()?, &mapping).build(&Device::auto()?)?)
}

/// A batch of ids, with its rows end to end.
fn ids(rows: &Value) -> Result<Vec<i64>> {
    Ok(from_value::<Vec<Vec<i64>>>(rows.clone())?.concat())
}

#[model]
mod vit {
    use tensorweld::models::vit::{Config, Vit};
    use tensorweld::prelude::*;

    pub const CONFIG: &str = include_str!("../configs/vit-base.json");

    #[init]
    fn init() -> Vit {
        Vit::new(Config::from_json(&Json::parse(CONFIG)))
    }

    #[forward]
    fn logits(net: &Vit, pixels: Tensor![u8; 1, 224, 224, 3]) -> Tensor {
        net.forward((pixels / 127.5 - 1.0).movedim(-1, 1))
    }
}

#[test]
fn vit_matches_transformers() -> Result<()> {
    let name = "google/vit-base-patch16-224";
    let mut model = load(vit::Model::builder(), name, vit::CONFIG, mappings::vit())?;
    let pixels = Vec::from_iter((0..224 * 224 * 3_u64).map(|at| (at * at / 4099 % 256) as u8));
    assert_matches(&model.logits(pixels)?.to_vec()?, 10, &reference("vit")["logits"]);
    Ok(())
}

#[model]
mod roberta {
    use tensorweld::models::roberta::{Config, Roberta};
    use tensorweld::prelude::*;

    pub const CONFIG: &str = include_str!("../configs/roberta-base.json");
    const T: Dim = Dim::up_to(512);

    #[init]
    fn init() -> Roberta {
        Roberta::new(Config::from_json(&Json::parse(CONFIG)))
    }

    #[forward]
    fn hidden(net: &Roberta, ids: Tensor![i64; 3, T]) -> Tensor {
        net.forward(ids, ids.ne(1))
    }
}

#[test]
fn roberta_matches_transformers() -> Result<()> {
    let (name, wanted) = ("FacebookAI/roberta-base", reference("roberta"));
    let mut model = load(roberta::Model::builder(), name, roberta::CONFIG, mappings::roberta())?;
    assert_matches(&model.hidden(ids(&wanted["ids"])?)?.to_vec()?, 307, &wanted["hidden"]);
    Ok(())
}

macro_rules! t5 {
    ($module:ident, $test:ident, $name:literal, $config:literal) => {
        #[model]
        mod $module {
            use tensorweld::models::t5::{Config, T5};
            use tensorweld::{models::transformer::Cache, prelude::*};

            pub const CONFIG: &str = include_str!($config);
            const S: Dim = Dim::up_to(256);

            #[init]
            fn init() -> (T5, Cache) {
                let net = T5::new(Config::from_json(&Json::parse(CONFIG)));
                let cache = net.cache(2, 256, 32);
                (net, cache)
            }

            #[forward]
    fn read(net: &T5, cache: &Cache, source: Tensor![i64; 2, S]) {
                net.remember(net.encode(source, source.ne(0)), source.ne(0), cache);
            }

            #[forward]
            fn step(
                net: &T5,
                cache: &Cache,
        ids: Tensor![i64; 2, 1],
                start: Tensor![i64],
            ) -> Tensor {
                net.logits(net.hidden_cached(ids, cache, start)).argmax(-1)
            }

            #[forward]
    fn logits(net: &T5, source: Tensor![i64; 2, S], ids: Tensor![i64; 2, 25]) -> Tensor {
                net.forward(source, source.ne(0), ids)
            }
        }

        #[test]
        fn $test() -> Result<()> {
            let wanted = reference(stringify!($module));
            let mut model =
                load($module::Model::builder(), $name, $module::CONFIG, mappings::t5())?;
            let logits = model.logits(ids(&wanted["source"])?, ids(&wanted["tokens"])?)?;
            assert_matches(&logits.to_vec()?, 9973, &wanted["logits"]);

            model.read(ids(&wanted["source"])?)?;
            let mut rows = [vec![0], vec![0]];
            for start in 0..24 {
                let next = model.step([rows[0][start], rows[1][start]], start as i64)?.to_vec()?;
                rows.iter_mut().zip(next).for_each(|(row, token)| row.push(token));
            }
            assert_eq!(json!(rows), wanted["tokens"]);
            Ok(())
        }
    };
}

t5!(t5, t5_matches_transformers, "google-t5/t5-small", "../configs/t5-small.json");
t5!(flan, flan_t5_matches_transformers, "google/flan-t5-small", "../configs/flan-t5-small.json");
