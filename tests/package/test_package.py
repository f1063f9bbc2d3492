"""Takes the built Graft as a user would: from its archive, and by FetchContent."""

import ctypes
import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from building import BUILD, ROOT, TINY_LLAMA, cached, run

# One worker takes them all, so that the package is made once.
pytestmark = pytest.mark.xdist_group("package")

C_FUNCTIONS = {
    "cuflash_attention_backward_f16",
    "cuflash_attention_backward_f32",
    "cuflash_attention_forward_f16",
    "cuflash_attention_forward_f32",
    "graft_attention",
    "graft_attention_backward",
    "graft_attention_backward_launch",
    "graft_attention_backward_plan",
    "graft_attention_launch",
    "graft_attention_plan",
    "graft_builder_constant",
    "graft_builder_create",
    "graft_builder_free",
    "graft_builder_input",
    "graft_builder_model",
    "graft_builder_node",
    "graft_builder_output",
    "graft_builder_sites",
    "graft_builder_type",
    "graft_cache_folder",
    "graft_checkpoint_describe",
    "graft_checkpoint_find",
    "graft_checkpoint_keep",
    "graft_checkpoint_load",
    "graft_decoder_capacity",
    "graft_decoder_create",
    "graft_decoder_encode",
    "graft_decoder_encode_tokens",
    "graft_decoder_encoder_input",
    "graft_decoder_feed",
    "graft_decoder_free",
    "graft_decoder_generate",
    "graft_decoder_logits",
    "graft_decoder_open",
    "graft_decoder_ranks",
    "graft_decoder_reset",
    "graft_decoder_roll_back",
    "graft_decoder_sequence",
    "graft_decoder_state",
    "graft_engine_add",
    "graft_engine_allow",
    "graft_engine_cancel",
    "graft_engine_capacity",
    "graft_engine_create",
    "graft_engine_event",
    "graft_engine_free",
    "graft_engine_idle",
    "graft_engine_open",
    "graft_engine_ranks",
    "graft_engine_stats",
    "graft_engine_step",
    "graft_engine_vocabulary",
    "graft_engine_why_unpacked",
    "graft_last_error",
    "graft_linear_attention",
    "graft_linear_attention_launch",
    "graft_linear_attention_plan",
    "graft_model_convert",
    "graft_model_explain",
    "graft_model_free",
    "graft_model_input_name",
    "graft_model_load",
    "graft_model_load_memory",
    "graft_model_load_quantised",
    "graft_model_open",
    "graft_model_optimise",
    "graft_model_output_name",
    "graft_model_quantise",
    "graft_model_save",
    "graft_model_verify",
    "graft_onnx_splice",
    "graft_plan_free",
    "graft_plan_kernel",
    "graft_plan_workspace_bytes",
    "graft_ranks_count",
    "graft_ranks_first",
    "graft_ranks_processes",
    "graft_ranks_share",
    "graft_session_create",
    "graft_session_device",
    "graft_session_free",
    "graft_session_launch",
    "graft_session_ranks",
    "graft_session_run",
    "graft_session_wait",
    "graft_set_interrupt_handler",
    "graft_sites_free",
    "graft_sites_json",
    "graft_sites_model",
    "graft_string_free",
    "graft_varlen_attention",
    "graft_varlen_attention_launch",
    "graft_varlen_attention_plan",
    "graft_varlen_attention_status",
    "graft_version",
}


def configure(source, build, *options, codes=(0,)):
    # A program that links a library with sanitizers needs them too.
    flags = " ".join(re.findall(r"-fsanitize\S+", cached("CMAKE_CXX_FLAGS_RELEASE")))
    common = ["-GNinja", f"-DCMAKE_EXE_LINKER_FLAGS={flags}"]
    if cuda := cached("GRAFT_CUDA_INCLUDE"):
        common.append(f"-DCUDAToolkit_ROOT={Path(cuda).parent}")
    return run("cmake", "-S", source, "-B", build, *common, *options, codes=codes)


@pytest.fixture(scope="module")
def examples(prefix, tmp_path_factory):
    build = tmp_path_factory.mktemp("examples")
    configure(ROOT / "examples", build, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", build)
    return build


@pytest.fixture
def library(prefix):
    found = list(prefix.glob("lib*/libgraft.so"))
    if not found:
        pytest.skip("libgraft is static in this build")
    return found[0]


def test_the_shared_library_exports_only_its_interface(library):
    lines = run("nm", "-DC", "--defined-only", library).stdout.splitlines()
    symbols = [line.split(maxsplit=2)[2] for line in lines if " A " not in line]
    names = sorted(re.split(r"[(<@]", symbol)[0].split()[-1] for symbol in symbols)
    overloads = 5 * [
        "cuflash::flash_attention_backward",
        "cuflash::flash_attention_forward",
    ]
    others = ["cuflash::get_error_string", "CreateEpFactories", "ReleaseEpFactory"]
    assert names == sorted([*C_FUNCTIONS, *overloads, *others])


def test_the_shared_library_needs_no_nvidia_library_to_load(library):
    assert not re.search(r"NEEDED.*lib(cu|nv)", run("readelf", "-d", library).stdout)


def test_the_c_interface_explains_as_the_command_does(prefix, library):
    if "-fsanitize" in cached("CMAKE_CXX_FLAGS_RELEASE"):
        pytest.skip("Python cannot load a library with sanitizers")
    graft = ctypes.CDLL(str(library))
    model, text = ctypes.c_void_p(), ctypes.c_char_p()
    assert graft.graft_model_load(bytes(TINY_LLAMA), ctypes.byref(model)) == 0
    assert graft.graft_model_explain(model, None, ctypes.byref(text)) == 0
    printed = run(prefix / "bin/graft", "explain", TINY_LLAMA, "--json").stdout
    assert text.value.decode() + "\n" == printed
    assert len(json.loads(printed)["sites"]) == 2
    graft.graft_string_free(text)
    graft.graft_model_free(model)


def test_the_installed_headers_are_the_listed_ones(prefix):
    """A header that has been released keeps its path, so the list only grows."""
    include = prefix / "include"
    installed = {str(path.relative_to(include)) for path in include.rglob("*.h")}
    listed = Path(__file__).with_name("installed_headers.txt").read_text().split()
    assert installed == set(listed)


def test_the_headers_are_few_and_complete(prefix, tmp_path):
    include = prefix / "include"
    headers = [str(path.relative_to(include)) for path in include.rglob("*.h")]
    internal = re.compile(
        r"/(recognition|onnx|cpu|cuda|c|precompile|tools|attention|fusion)/"
        r"|/backends/device|/lowering/"
    )
    assert not list(filter(internal.search, headers))
    source = tmp_path / "all.cc"
    source.write_text("".join(f'#include "{header}"\n' for header in headers))
    compiler = cached("CMAKE_CXX_COMPILER")
    run(compiler, "-std=c++20", "-M", "-I", include, source)


def test_the_c_headers_are_c99(prefix, tmp_path):
    source = tmp_path / "both.c"
    source.write_text(
        '#include "cuflash/flash_attention.h"\n#include "graft/c_api.h"\n'
    )
    flags = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-fsyntax-only"]
    run(cached("CMAKE_C_COMPILER"), *flags, "-I", prefix / "include", source)


def test_nothing_installed_points_into_the_build(prefix):
    for path in prefix.rglob("*.cmake"):
        text = path.read_text(encoding="utf-8")
        assert str(ROOT) not in text and str(BUILD) not in text, path


def find_component(prefix, folder, component, target, without, codes=(0,)):
    (folder / "main.c").write_text("int main(void) { return 0; }\n")
    (folder / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.22)\nproject(user C CXX)\n"
        f"find_package(graft 0.1 REQUIRED COMPONENTS {component})\n"
        f"add_executable(user main.c)\ntarget_link_libraries(user {target})\n"
    )
    options = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in without]
    options.append(f"-DCMAKE_PREFIX_PATH={prefix}")
    return configure(folder, folder / "build", *options, codes=codes)


def test_the_passes_need_no_protobuf(prefix, tmp_path):
    find_component(prefix, tmp_path, "passes", "graft::passes", ["Protobuf"])


def test_the_shared_library_needs_no_other_package(prefix, library, tmp_path):
    without = ["Protobuf", "absl", "spdlog"]
    find_component(prefix, tmp_path, "graft", "graft::graft", without)


def test_an_unknown_component_is_named(prefix, tmp_path):
    result = find_component(prefix, tmp_path, "pases", "", [], codes=(1,))
    assert "no component pases" in result.stderr


def test_own_kernel_example(examples):
    printed = run(examples / "own_kernel").stdout
    assert "launch my_flash with scale 0.125\ncall all_reduce\n" in printed


def test_gate_example(examples):
    assert run(examples / "gate_test").stdout.count("ok ") == 4


@pytest.mark.parametrize("example", ["decode_loop", "from_c"])
def test_decoding_examples_agree_with_the_command(prefix, examples, example):
    arguments = [TINY_LLAMA, "--tokens", "5,17,42", "--max-new", "16"]
    expected = run(prefix / "bin/graft", "generate", *arguments).stdout
    printed = run(examples / example, TINY_LLAMA, 5, 17, 42).stdout
    assert printed.splitlines()[-1].split() == expected.strip().split(",")


def test_builder_example(examples):
    assert float(run(examples / "build_graph").stdout) == 1 / 64


def test_serving_example(examples):
    printed = run(examples / "serve_requests").stdout
    assert "request 0 leaves; 24 blocks are free" in printed


def test_cuflash_example(examples):
    program = examples / "cuflash_step"
    required = os.environ.get("GRAFT_REQUIRE_GPU") == "1"
    if not required and not program.exists():
        pytest.skip("needs CUDA's runtime library")
    result = run(program, codes=(0,) if required else (0, 2))
    if result.returncode == 2:
        pytest.skip(f"it builds and starts, but there is {result.stderr.strip()}")
    assert "the mean of dV is" in result.stdout


def test_fetch_content_takes_graft_without_its_tests_or_options(tmp_path):
    """It compiles only the project's own sources: Graft's have been compiled."""
    options = [
        f"-DFETCHCONTENT_SOURCE_DIR_GRAFT={ROOT}",
        "-DGRAFT_URL=unused",
        "-DGRAFT_TAG=unused",
        "-DCMAKE_DISABLE_FIND_PACKAGE_GTest=ON",
        "-DCMAKE_DISABLE_FIND_PACKAGE_CLI11=ON",
    ]
    configure(ROOT / "tests/package/fetched", tmp_path, *options)
    commands = run("ninja", "-C", tmp_path, "-t", "commands", "all").stdout
    assert "GRAFT_FAST_MATH" not in commands and "make_kernels" not in commands
    for source in ("gate_test.cc", "from_c.c"):
        (command,) = re.findall(rf"^.* -c \S*/examples/{source}$", commands, re.M)
        subprocess.run(command + " -E", shell=True, check=True, cwd=tmp_path)
