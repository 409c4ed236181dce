"""Writes `gguf_files/`, beside this file, with llama.cpp's own converter, quantiser and tokenizer.

usage: gguf_files.py LLAMA_CPP_CHECKOUT, with its llama-quantize, llama-gguf-split and llama-tokenize on PATH

- FAMILY.gguf is that checkpoint of `families/`, without a vocabulary.
- mixed-*.gguf is a tiny Llama in two parts, with matrices of every type. mixed.run has transformers' logits
  for the values that the `gguf` package finds in it.
- bpe.gguf and sentencepiece.gguf are vocabularies. tokens.json has what llama.cpp makes of a text with them.

mixed.json is what `Gguf::config` makes of that Llama, which a test needs when it is built.
"""

import io
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

CHECKOUT = Path(sys.argv[1])
sys.path[:0] = [str(CHECKOUT), str(CHECKOUT / "gguf-py")]

import conversion  # noqa: E402
import gguf  # noqa: E402
import sentencepiece  # noqa: E402
import tokenizers  # noqa: E402
import torch  # noqa: E402
import transformers as hf  # noqa: E402
from safetensors.torch import save_file  # noqa: E402

FOLDER = Path(__file__).with_suffix("")
FAMILIES = "gemma2 gemma3 granitemoe llama mixtral phi3 qwen2_moe qwen3 qwen3_5 qwen3_5_moe smollm3"
TYPES = {
    "attn_q": "q4_k",
    "attn_k": "q5_k",
    "attn_v": "q6_k",
    "attn_output": "q5_0",
    "ffn_gate": "q4_0",
    "ffn_up": "q4_k",
    "ffn_down": "q8_0",
}
TEXT = (
    "<s>It's  1234567 o'CLOCK,\n\n  and we'LL say:\t\"naïve\" camelCaseWords in a/b.//\nनमस्ते दुनिया 🦀!\r\n"
    "<|im_end|> x=3.14 <tool>  done.  "
)
PRE_TOKENIZERS = "dbrx gpt-2 gpt-4o llama-bpe qwen2 qwen35 refact smaug-bpe smollm tekken"


def run(*command: object) -> str:
    return subprocess.run([str(part) for part in command], check=True, capture_output=True).stdout.decode()


def convert(checkpoint: Path, path: Path, **options: bool) -> None:
    settings = json.loads((checkpoint / "config.json").read_text())
    size = settings.get("text_config", settings)["vocab_size"]

    def set_vocab(model: Any) -> None:  # noqa: ANN401
        model.gguf_writer.add_tokenizer_model("none")
        model.gguf_writer.add_uint32(f"{model.gguf_writer.arch}.vocab_size", size)

    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(shutil.copytree(checkpoint, Path(scratch) / checkpoint.name))
        # Gemma 3's converter cuts the embedding to the tokenizer's size.
        (copy / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [0] * size}, "added_tokens": []}))
        usual = conversion.get_model_class(settings["architectures"][0])
        members = {"model_arch": usual.model_arch, "set_vocab": set_vocab, "no_mtp": True}
        type(usual.__name__, (usual,), members)(copy, gguf.LlamaFileType.MOSTLY_BF16, path, **options).write()


@torch.no_grad()
def mixed(scratch: Path) -> None:
    sizes = {
        "vocab_size": 24,
        "hidden_size": 256,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "head_dim": 16,
    }
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=1))
    for weight in model.parameters():
        weight.add_(torch.randn_like(weight) * 0.1)
    model.save_pretrained(scratch / "mixed")
    convert(scratch / "mixed", scratch / "floats.gguf")
    chosen = [part for name, kind in TYPES.items() for part in ["--tensor-type", f"{name}={kind}"]]
    tables = ["--token-embedding-type", "q5_k", "--output-tensor-type", "q6_k"]
    run("llama-quantize", *chosen, *tables, scratch / "floats.gguf", scratch / "mixed.gguf", "Q4_K_M")
    run("llama-gguf-split", "--split-max-tensors", 7, scratch / "mixed.gguf", FOLDER / "mixed")

    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(scratch / "mixed.gguf").tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    for name, weight in model.named_parameters():
        tensor = stored[names.get_name(name, try_suffixes=[".weight"])]
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if "q_proj" in name or "k_proj" in name:
            values = values.reshape(-1, 8, 2, 256).transpose(1, 2)
        weight.copy_(values.reshape(weight.shape))
    ids = torch.randint(0, 24, (1, 12))
    save_file({"ids": ids[0].float(), "logits": model.eval()(ids).logits[0]}, FOLDER / "mixed.run")


def vocabulary(path: Path, kind: str, tokens: list[str], types: list[int], **more: Any) -> list[int]:  # noqa: ANN401
    """Writes a file that has only these, and gives llama.cpp's tokens for the text."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model(kind)
    writer.add_token_list([*tokens, "<|im_end|>", "<tool>"])
    writer.add_token_types([*types, gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED])
    writer.add_bos_token_id(tokens.index("<s>"))
    writer.add_eos_token_id(tokens.index("</s>"))
    writer.add_chat_template("{{ bos_token }}{{ messages[0].content }}")
    for key, value in more.items():
        getattr(writer, f"add_{key}")(value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return json.loads(run("llama-tokenize", "--ids", "--no-escape", "-m", path, "-p", TEXT))


def vocabularies(scratch: Path) -> dict[str, list[int]]:
    # Trained on the whole text, its merges would cross wherever a pre-tokenizer failed to cut.
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    bpe.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    bpe.train_from_iterator([TEXT], tokenizers.trainers.BpeTrainer(vocab_size=340, initial_alphabet=alphabet))
    model = json.loads(bpe.to_str())["model"]
    tokens = [
        token for token in sorted(model["vocab"], key=model["vocab"].get) if token not in ["<s>", "<tool>"]
    ]
    merges = [" ".join(pair) for pair in model["merges"] if "".join(pair) in tokens]
    types = [gguf.TokenType.NORMAL] * len(tokens) + [gguf.TokenType.CONTROL] * 2
    found = {}
    for name in PRE_TOKENIZERS.split():
        path = (FOLDER if name == "gpt-2" else scratch) / "bpe.gguf"
        found[name] = vocabulary(
            path, "gpt2", [*tokens, "<s>", "</s>"], types, tokenizer_pre=name, token_merges=merges
        )

    trained = io.BytesIO()
    options = {"vocab_size": 400, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([__doc__]), model_writer=trained, **options
    )
    pieces = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    tokens = [pieces.id_to_piece(at) for at in range(len(pieces))]
    special = [gguf.TokenType.UNKNOWN] + [gguf.TokenType.CONTROL] * 2 + [gguf.TokenType.BYTE] * 256
    types = special + [gguf.TokenType.NORMAL] * (len(tokens) - len(special))
    scores = [pieces.get_score(at) for at in range(len(pieces))] + [-1000.0] * 2
    found["sentencepiece"] = vocabulary(
        FOLDER / "sentencepiece.gguf", "llama", tokens, types, token_scores=scores
    )
    return found


if __name__ == "__main__":
    torch.manual_seed(0)
    FOLDER.mkdir(exist_ok=True)
    for family in FAMILIES.split():
        # Two have the layouts that the converter writes only when asked.
        fused = {"fuse_qkv": family == "qwen3", "fuse_gate_up_exps": family == "qwen3_5_moe"}
        convert(FOLDER.with_name("families") / family, FOLDER / f"{family}.gguf", **fused)
    with tempfile.TemporaryDirectory() as folder:
        mixed(Path(folder))
        (FOLDER / "tokens.json").write_text(
            json.dumps({"text": TEXT, "ids": vocabularies(Path(folder))}) + "\n"
        )
