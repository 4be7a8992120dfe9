"""What the package imports, and the private names of other packages that it relies on."""

import ast
import importlib
import re
import subprocess
import sys
import tomllib
from functools import cache, reduce
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "medvcd_sdk"

ON_A_MODEL = [
    "_beam_search",
    "_check_early_stop_heuristic",
    "_expand_inputs_for_generation",
    "_extract_generation_mode_kwargs",
    "_get_logits_processor",
    "_get_running_beams_for_next_iteration",
    "_get_top_k_continuations",
    "_prefill",
    "_prepare_generation_config",
    "_sample",
    "_update_finished_beams",
    "_update_model_kwargs_for_generation",
    "_validate_generated_length",
    "_validate_generation_mode",
    "_validate_model_kwargs",
    "config._attn_implementation",
    "config._attn_implementation_internal",
    # These are torch's.
    "_buffers",
    "_compiled_call_impl",
    "_forward_hooks",
    "_forward_pre_hooks",
    "_modules",
    "_parameters",
    "lm_head.weight._version",
]
IN_SOURCE = {
    "transformers.generation.utils": ["_reorder_cache", "_eos_token_tensor", "_pad_token_tensor"],
    "transformers.utils.output_capturing": ["_output_capturing_hooks_installed"],
    "transformers.utils.hub": ["_raise_exceptions_for_missing_entries"],
    "accelerate.hooks": ["_hf_hook"],
    "torch._dynamo.eval_frame": ["_orig_mod", "_torchdynamo_orig_callable"],
    "torch.serialization": ["_checkpoint_offset"],
}
IN_TORCH = [
    "_C._aoti.AOTIModelPackageLoader",
    "_C._autograd._enable_record_function",
    "_foreach_copy_",
    "_foreach_zero_",
    "_inductor.aoti_compile_and_package",
    "_inductor.lowering.register_lowering",
    "_inductor.mkldnn_ir.LinearUnary",
    "_subclasses.FakeTensorMode",
    "ops.mkldnn._linear_pointwise",
    "ops.mkldnn._reorder_linear_weight",
    "ops.aten.add.Tensor._schema",
]
PUBLIC_DESPITE_THE_UNDERSCORE = {"_asdict", "_make", "_replace", "_fields"}


@cache
def sources(*folders):
    paths = [
        path for folder in folders for path in folder.rglob("*.py") if "build" not in path.parts
    ]
    return [(path, ast.parse(path.read_text("utf-8"))) for path in paths]


def imported(nodes):
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_no_private_name_of_torch_is_needed_at_import():
    for path, tree in sources(PACKAGE, ROOT / "adapters"):
        assert not [name for name in imported(tree.body) if re.match(r"torch\b.*\._", name)], path


def test_each_private_name_is_still_there():
    for module in ("lowering", "mkldnn_ir"):
        importlib.import_module(f"torch._inductor.{module}")
    model = tiny.llava(num_hidden_layers=1)
    for owner, names in ((model, ON_A_MODEL), (torch, IN_TORCH)):
        for name in names:
            reduce(getattr, name.split("."), owner)
    for module, names in IN_SOURCE.items():
        text = Path(importlib.import_module(module).__file__).read_text("utf-8")
        assert all(re.search(rf"\b{name}\b", text) for name in names), module


def test_those_are_all_and_transformers_own_stay_in_hf():
    listed = {part for name in ON_A_MODEL + IN_TORCH for part in name.split(".")}
    listed |= {name for names in IN_SOURCE.values() for name in names}
    theirs = {*dir(transformers.GenerationMixin), "_attn_implementation", "_from_config"}
    for path, tree in sources(PACKAGE, ROOT / "adapters"):
        used = {
            node.attr
            for node in ast.walk(tree)
            if isinstance(node, ast.Attribute) and re.match(r"_(?!_)", node.attr)
            if not (isinstance(node.value, ast.Name) and node.value.id in ("self", "cls"))
        }
        used -= {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
        assert used - PUBLIC_DESPITE_THE_UNDERSCORE <= listed, path
        assert path.parent.name == "hf" or not used & theirs, path


def declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = project["optional-dependencies"]
    lines = [line for name in extras.keys() - {"dev", "docs"} for line in extras[name]]
    return {canonicalize_name(Requirement(each).name) for each in project["dependencies"] + lines}


def modules_of(distributions):
    owners = packages_distributions().items()
    return {name for name, own in owners if distributions & set(map(canonicalize_name, own))}


def test_every_imported_package_is_declared():
    allowed = {*sys.stdlib_module_names, "medvcd_sdk", "medvcd_adapters", *modules_of(declared())}
    allowed |= {name.replace("-", "_") for name in declared()}  # Extras that are not installed.
    for path, tree in sources(PACKAGE, ROOT / "adapters"):
        assert {name.split(".")[0] for name in imported(ast.walk(tree))} <= allowed, path


def test_wrap_works_without_the_packages_that_only_other_features_need():
    core = {"torch", "transformers", "numpy", "pillow", "pluggy", "lazy-loader"}
    helpers = {"accelerate", "cachetools", "platformdirs"}
    of_transformers = {"huggingface-hub", "tokenizers", "safetensors", "jinja2", "markupsafe"}
    of_those = {"filelock", "psutil"}
    absent = sorted(modules_of(declared() - core - helpers - of_transformers - of_those))
    assert {"torchvision", "sentencepiece", "pydicom", "markdown_it"} <= set(absent)
    script = f"""
import sys
sys.modules.update(dict.fromkeys({absent}))
import medvcd_sdk
import torch, transformers
shape = dict(hidden_size=32, intermediate_size=32, num_attention_heads=4, num_hidden_layers=2)
tower = dict(shape, image_size=32, patch_size=8)
config = transformers.LlavaConfig(text_config=shape, vision_config=tower, image_token_index=3)
model = transformers.LlavaForConditionalGeneration(config).eval()
inputs = dict(input_ids=torch.tensor([[1, *[3] * 16, 9]]), pixel_values=torch.ones(1, 3, 32, 32))
wrapped = medvcd_sdk.wrap(model)
tokens = wrapped.generate(**inputs, max_new_tokens=3, eos_token_id=None)
print(wrapped.adapter.name, tokens.shape[1])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["token-id", "21"], done.stderr
    assert "'medvcd-sdk' is broken" not in done.stderr


@pytest.mark.parametrize("folder", [PACKAGE, ROOT / "adapters"], ids=lambda folder: folder.name)
def test_every_public_class_and_function_says_what_it_does(folder):
    definitions = (ast.FunctionDef, ast.ClassDef)
    trees = sources(*{PACKAGE, folder})
    classes = [node for _, tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    # A method that overrides one of a contract's, or of torch's, inherits its description.
    described = {"forward"} | {
        member.name
        for node in classes
        for member in node.body
        if isinstance(member, ast.FunctionDef) and ast.get_docstring(member)
    }
    bare = []
    for path, tree in sources(folder):
        for node in tree.body:
            if isinstance(node, definitions) and not node.name.startswith("_"):
                members = [m for m in node.body if isinstance(m, definitions)]
                members = members if isinstance(node, ast.ClassDef) else []
                inherited = described if getattr(node, "bases", None) else ()
                for each in [node, *(m for m in members if m.name not in inherited)]:
                    if not each.name.startswith("_") and not ast.get_docstring(each):
                        bare.append(f"{path.relative_to(ROOT)}: {each.name}")
    assert not bare, "\n".join(bare)
