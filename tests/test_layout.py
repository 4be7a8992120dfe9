"""The direction of imports, the optional speed room, and the private names that we rely on."""

import ast
import importlib
import re
import subprocess
import sys
from functools import cache, reduce
from pathlib import Path

import pytest
import tiny
import torch
import transformers

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "medvcd_sdk"
# A part may import those on the lines below its own.
LEVELS = [
    "__main__",
    "cli",
    "bench serve witnesses",
    "evaluation explain testing",
    "vlm",
    "calibration methods",
    "speed",
    "engine",
    "plugin",
    "hf pages",
    "claims images ops prompts samples",
    "files notebook store swaps thoughts",
    "errors",
]
# `wrap` is the one place that looks for the speed room, and it does without.
UPWARD = {("engine/wrapped.py", "speed")}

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


def test_imports_run_one_way():
    level = {name: place for place, line in enumerate(LEVELS) for name in line.split()}
    for path, tree in sources(PACKAGE):
        place = path.relative_to(PACKAGE)
        own = place.parts[0].removesuffix(".py")
        for node in tree.body:
            if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
                node.body = []
        for name in imported(ast.walk(tree)) if own != "__init__" else ():
            package, part, *_ = [*name.split("."), own]
            assert package != "medvcd_adapters", place
            # A name of the package itself, such as `wrap`, counts as its top.
            part = part if part in level or package != "medvcd_sdk" else "cli"
            if package == "medvcd_sdk" and part != own:
                assert level[part] > level[own] or (place.as_posix(), part) in UPWARD, (place, name)
                assert part != "speed" or (place.as_posix(), part) in UPWARD, place


def test_no_private_name_of_torch_is_needed_at_import():
    for path, tree in sources(PACKAGE, ROOT / "adapters"):
        assert not [name for name in imported(tree.body) if re.match(r"torch\b.*\._", name)], path


def test_each_private_name_is_still_there():
    importlib.import_module("torch._inductor")
    model = tiny.llava(num_hidden_layers=1)
    for owner, names in ((model, ON_A_MODEL), (torch, IN_TORCH)):
        for name in names:
            reduce(getattr, name.split("."), owner)
    for module, names in IN_SOURCE.items():
        text = Path(importlib.import_module(module).__file__).read_text("utf-8")
        assert all(re.search(rf"\b{name}\b", text) for name in names), module


def test_those_are_all_and_transformers_own_stay_in_their_room():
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


def test_without_the_speed_room_the_tokens_are_the_same_and_compiling_is_refused(smolvlm_folder):
    script = f"""
import sys
sys.modules["medvcd_sdk.speed"] = None
import medvcd_sdk, pytest, tiny
vlm = medvcd_sdk.load({str(smolvlm_folder)!r})
print(vlm.ask(tiny.picture(), "Why?", max_new_tokens=5).token_ids)
with pytest.raises(medvcd_sdk.MedVCDError, match="speed"):
    medvcd_sdk.wrap(vlm.model, compile=True)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT / "tests", capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    from medvcd_sdk import load

    expected = load(smolvlm_folder).ask(tiny.picture(), "Why?", max_new_tokens=5).token_ids
    assert done.stdout.strip() == str(expected)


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
