"""What stands in for the things that examples take for granted: files, variables, a GPU, and time."""

import re
import shlex
from pathlib import Path

import numpy as np

from checkpoints import Checkpoint, floats, gptq
from make_moe_gguf import Sizes, write_model
from support import BUILD, ROOT, normal

HIDDEN = 256
ON_CPU = "needs a GPU; it ran on the CPU instead"
IN_CHECKOUT = f"env --chdir {shlex.quote(str(ROOT))} "
# The command ends with 1 for a device that is absent, and with 2 for a mistake in its options.
OPTIONS_ONLY = r"status=0\n\1--device cuda:99\2 || status=$?\ntest $status = 1"

# (pattern, replacement, reason), applied in order. With a reason, the example counts as skipped even if what is left
# of it runs. With no replacement, nothing runs.
CHANGES = [
    (r"^make ", IN_CHECKOUT + "make --dry-run ", "builds the project; it had a dry run"),
    (r"^cmake .*--preset (\S+).*", IN_CHECKOUT + r"cmake --list-presets | grep -w \1", "builds the project"),
    (r"^(cmake (?!--install)|pip )", None, "builds the project"),
    (r"build-sanitize|bin/fuzz_", None, "needs the sanitized build"),
    (r"\b(PEER|GGML)\b", None, "needs a peer's benchmark"),
    (r"^(bench/python_(transformers|quality)|examples/train_lora)\.py", None, "needs a trained model"),
    (r"^bench/(cuda_table|python_gpu)\.py|moeblas_conformance .*(cuda|vulkan)", None, "needs a GPU"),
    (r"^(\S*moeblas .*)--device (?!cpu)\S+([^#]*).*", OPTIONS_ONLY, "needs a GPU; its options were checked"),
    (r" \[--device cuda\]", "", None),
    (r'(?m)^([^#\n]*)"cuda"', r'\1"cpu"', ON_CPU),
    (r'"nccl"', '"gloo"', ON_CPU),
    # A synopsis runs with and without its [optional parts], which the test sees to.
    (r"\bFILE\b", "floats.gguf", None),
    (r"--(layer|expert) N\b", r"--\1 1", None),
    (r"\bTYPE\b", "q4_0", None),
    (r"\bNAME(.*) \[(--expert 1)\]", r"blk.1.ffn_up_exps.weight\1 \2", None),
    # Smaller and shorter.
    (r"\bqwen3-30b-a3b\b", "8/2/1024/1024", None),
    (r"\bdense(?=:| --)", "4096/1024", None),
    (r"(--tokens) [\d,-]+", r"\1 1,8", None),
    (r"(moeblas bench|cpu_paired\.py)(?!.* --seconds)", r"\1 --seconds 0", None),
    (r"^(.*python_training\.py).*", r"\1 --shape 4/2/64/64 --tokens 8 --seconds 0", None),
    (r"cpu_paired\.py", r"\g<0> --rounds 1", None),
    (r"(moeblas compare \S+)[^#]*", r"\1 --rounds 1 -- -p 8 -n 2 -r 1 -t 1 ", None),
    (r"(make_moe_gguf\.py .*)", r"\1 --layers 1 --embd 256 --ff 256 --experts 8", None),
    (r"(llama-bench -m \S+)[^#]*", r"\1 -p 8 -n 2 -r 1 -t 1 ", None),
    # On a port that is free.
    (r"^torchrun", "torchrun --local-addr 127.0.0.1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0", None),
]
VARIABLES = {"LLAMA_ARG_HOST": "server.sock", "GLOO_SOCKET_IFNAME": "lo", "OMP_WAIT_POLICY": "passive"}
ONE_RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


def adapt(code):
    """The code to run, or None; and why that is not the example itself, or None."""
    lack = None
    for pattern, replacement, reason in CHANGES:
        if re.search(pattern, code):
            if replacement is None:
                return None, reason
            code, lack = re.sub(pattern, replacement, code), lack or reason
    return code, lack


def gguf_model(architecture="qwen3moe", expert_type="f16", **sizes):
    return lambda path: write_model(path, architecture, Sizes(**{"layers": 4} | sizes), expert_type=expert_type)


def chat_model(path):
    from test_transformers import add_chat_template, change

    gguf_model(expert_type="q4_0", layers=1)(path)
    change(path, add_chat_template, path)


def whole_checkpoint(model_type, in_fp8=False):
    def write(path):
        from test_transformers import DIALECTS, random_model, rewrite

        to_fp8, quantization = DIALECTS["fp8"]

        def convert(name, tensor):
            if name.endswith("proj.weight"):
                parts, values = to_fp8(tensor)
                return {name.removesuffix("weight") + role: part for role, part in parts.items()}, values

        random_model(model_type, hidden_size=256, intermediate_size=256).save_pretrained(path)
        if in_fp8:
            rewrite(path, convert, quantization)

    return write


def link_to(target):
    return lambda path: path.symlink_to(target)


# A file is made when an example first names it. A page may have its own.
FILES = {
    **{name: link_to(ROOT / name) for name in ("bench", "examples", "include", "tools")},
    **{name: link_to(BUILD) for name in ("build", "build-install")},
    "model.gguf": gguf_model(ff=64),
    "floats.gguf": gguf_model(layers=2, ff=64),
    "Qwen3-30B-A3B-Q4_K_M.gguf": chat_model,
    "Qwen3-30B-A3B": Checkpoint(floats(np.float16), HIDDEN, 256).save,
    "Qwen3-30B-A3B-GPTQ-Int4": Checkpoint(gptq(128), HIDDEN, 256).save,
    "Qwen3-30B-A3B-FP8": whole_checkpoint("qwen3_moe", in_fp8=True),
    "granite-3.1-1b-a400m-instruct": whole_checkpoint("granitemoe"),
    "x.npy": lambda path: np.save(path, normal(16, HIDDEN)),
    "i.npy": lambda path: np.save(path, np.tile([0, 1], (16, 1))),
    "w.npy": lambda path: np.save(path, normal(16, 2)),
}
PAGE_FILES = {
    "docs/guide/command-line.md": {
        "model.gguf": gguf_model("deepseek2", "q4_0", experts=16, used=4, dense=1, groups=4, groups_used=2)
    },
    "docs/guide/pytorch.md": {"model.gguf": gguf_model(layers=1, experts=128, ff=32)},
}


def make_files(page, code):
    """In the current folder."""
    makers = FILES | PAGE_FILES.get(page, {})
    for name in {"build", *re.findall(r"[\w.-]+", code)} & makers.keys():
        if not Path(name).exists():
            makers[name](Path(name))


def python_names(page):
    """Those that a page's snippets use and do not define."""
    if page == "docs/guide/python.md":
        return {name: normal(8, HIDDEN, HIDDEN) for name in ("gate", "up", "down")} | {"router": normal(8, HIDDEN)}
    if page not in ("docs/guide/pytorch.md", "docs/guide/transformers.md", "docs/guide/fine-tuning.md"):
        return {}
    import torch

    tokens = torch.arange(3, 11)[None]
    names = {"x": torch.randn(5, HIDDEN), "adapter": torch.nn.Linear(HIDDEN, HIDDEN)}
    return names | {"prompt": tokens, "typical_prompts": tokens, "path": "model.gguf"}
