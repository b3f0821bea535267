import io
import re
import sys

import numpy as np
import pytest

import opgen
import opgen_runtime
from opgen._upstream.sources import Found

SOFTMAX = (
    "cpu,softmax,jit:avx2,forward_training,src:f32::blocked:ab::f0 dst:f32::blocked:ab::f0,,"
    "alg:softmax_accurate axis:1,8x40,0.004"
)
LOG = f"""\
Loading the model
onednn_verbose,v1,info,oneDNN v3.9.0
onednn_verbose,v1,primitive,info,template:operation,engine,primitive,implementation
onednn_verbose,v1,primitive,create:cache_miss,{SOFTMAX}
onednn_verbose,v1,primitive,exec,{SOFTMAX}
onednn_verbose,v1,primitive,exec,cpu,convolution,jit:avx2,forward_training,src:f32::blocked:abcd::f0,,,mb1_ic3oc8,1.5
onednn_verbose,v1,primitive,exec,cpu,prelu,jit_uni,forward_training,\
data:f32::blocked:abcd::f0 wei:f32:a:blocked:abcd::f0,attr-scratchpad:user,,2x3x4x5:1x3x1x1,0.002
"""


@pytest.fixture
def file(tmp_path):
    def write(text):
        (tmp_path / "model.log").write_bytes(text.encode())
        return tmp_path / "model.log"

    return write


def entries(path):
    return [request.entry for request in Found(path).requests]


def test_a_log_gives_a_bundle_of_what_the_model_ran(command, file):
    log = file("\ufeff" + LOG.replace("\n", "\r\n"))
    status, out, _ = command(f"build --from {log}")
    assert status == 0
    assert "2 distinct calls; passed over 1 (1 convolution)" in out
    ops = opgen_runtime.load(log.with_suffix(".opgen"))
    np.testing.assert_allclose(ops.softmax(np.zeros((8, 40), np.float32)), 1 / 40, rtol=1e-6)
    assert (ops.prelu(np.full((2, 3, 4, 5), -2, np.float32), np.full(3, 0.5, np.float32)) == -1).all()
    with pytest.raises(opgen.KernelNotFound):
        ops.log_softmax(np.zeros((8, 40), np.float32))


@pytest.mark.parametrize(
    "line",
    [
        f"onednn_verbose,v1,1693533460193.346924,primitive,exec,{SOFTMAX}",
        f"[rank 0] onednn_verbose,primitive,exec,{SOFTMAX.replace(':f32', '_f32')}",
        "dnnl_verbose,exec,cpu,softmax,jit,forward,data_f32::blocked:ab:f0 diff_undef::undef::f0,,axis:1,8x40,1",
        f"Epoch 1onednn_verbose,v1,primitive,exec,{SOFTMAX}loss=3, step 4",
        f"###onednn_verbose,v1,primitive,exec,{SOFTMAX}",
        f"\x1b[32m_dnnl_verbose,create:persistent_cache_hit,{SOFTMAX}",
        f"onednn_verbose,exec,gpu:0,reorder,jit,undef,,,,4x4,0.1onednn_verbose,exec,{SOFTMAX}",
        f"onednn_verbose,info,cpu,isa:AVX2onednn_verbose,exec,{SOFTMAX}",
        f"onednn_verbose,v1,primitive,create:dispatch,softmax,cpu,softmax,jit,bad isa\ndnnl_verbose,exec,{SOFTMAX}",
        f"softmax took 3 ms\nmkldnn_verbose,exec,{SOFTMAX}",
        "mkldnn_verbose,exec,cpu,softmax,jit:avx2,forward_inference,data_f32::blocked:ab:f0,axis:1,8x40,0.02",
        "8x40",
        "./benchdnn --softmax --dir=FWD_D,FWD_I 8x40\n--conv --reset --mb=2 ic3oc8",
    ],
)
def test_other_spellings_give_the_same_call(file, line):
    assert entries(file(line)) == entries(file(f"onednn_verbose,v1,primitive,exec,{SOFTMAX}"))


def test_a_logs_layouts_and_attributes_are_kept(file):
    forward, backward = entries(
        file(
            "onednn_verbose,v1,primitive,exec,cpu,softmax,ref,forward_inference,src:bf16::blocked:ab:64x1:f0 "
            "dst:u8:p:blocked:aB16b::f0,attr-scales:src0:0:f32+dst:0:f32 "
            "attr-post-ops:binary_add:f32:2:any+eltwise_linear:0.5:2,alg:softmax_log axis:0,8x40,1\n"
            "onednn_verbose,v1,primitive,exec,cpu,softmax,ref,backward_data,src:f16::blocked:ab::f0 "
            "dst:f32::blocked:ba::f0 diff_dst:f32::blocked:ab::f0,,alg:softmax_accurate axis:1,8x40,1\n"
        )
    )
    assert (forward["op"], forward["strides"], forward["out"]["layout"]) == ("log_softmax", "64x1", "aB16b")
    assert (forward["src_scale"], [op[0] for op in forward["post_ops"]]) == (1, ["add", "linear"])
    assert (backward["op"], backward["layout"], backward["out_dtype"]) == ("softmax_backward", "ba", "f16")
    assert backward["dy"] == {"shape": "8x40", "dtype": "f32"}


def test_a_log_comes_through_a_pipe(command, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(LOG.encode())))
    assert "2 distinct calls" in command("build --from - --dry-run")[1]
    assert "name the bundle with -o" in command("build --from -")[2]


def test_miopen_lines(file):
    found = Found(
        file(
            "MIOpen(HIP): Command [LogCmd] ./bin/MIOpenDriver softmarginlossfp16 -D 4x5 -R sum -F 0\n"
            "# MIOpenDriver reduceextreme\nreduceextreme -O 3  # min\nMIOpenDriver conv -n 1\nbnorm -n 1\n"
        )
    )
    assert [it.entry["op"] for it in found.requests] == ["soft_margin_loss", "soft_margin_loss_backward", "min"]
    assert found.passed_over == {"conv": 1, "bnorm": 1}


def test_miopen_lines_glued_to_other_output(file):
    logged = "MIOpen(HIP): Command [LogCmdSoftmax] ./bin/MIOpenDriver softmax -n 2 -c 21 -H 4 -W 8 -F {} -A 1.000000"
    found = Found(file(f"## 20%{logged.format(1)}{logged.format(2)}\nstepMIOpenDriver reduceextreme\n--softmax 8x40"))
    assert [it.entry["op"] for it in found.requests] == ["softmax", "softmax_backward", "argmin"]
    assert found.passed_over == {"benchdnn commands within a log": 1}


@pytest.mark.parametrize("output", ["\n", "loss 0.5\n"])
def test_a_line_cut_anywhere_by_other_output_is_read_or_named(file, output):
    line = f"onednn_verbose,v1,primitive,exec,{SOFTMAX}"
    whole = entries(file(f"{LOG.splitlines()[-1]}\n{line}"))
    for cut in range(len(line)):
        try:
            assert entries(file(f"{LOG.splitlines()[-1]}\n{line[:cut]}{output}{line[cut:]}")) == whole
        except opgen.InvalidArgument as error:
            assert re.search(r"model\.log:[23]:", str(error))


@pytest.mark.parametrize(
    "name", ["softmax/harness_softmax_dropout", "softmax/test_softmax_smoke", "prelu/test_prelu_ci"]
)
def test_a_batch_file_needs_no_driver_named(command, shared, name):
    status, out, _ = command(f"build --from {shared / 'cases/benchdnn' / name} --dry-run --target cuda:sm_90")
    assert status == 0
    assert "distinct calls" in out and "kernels" in out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"\nonednn_verbose,v1,primitive,exec,{SOFTMAX[:60]}", "model.log:2: the line of a softmax primitive ends"),
        (
            "mkldnn_verbose,exec,reorder,jit:uni,undef,in:f32_nc out:f32_nc,num:1,8x40,0.6\n"
            "mkldnn_verbose,exec,softmax,ref:any,forward_inference,fdata:nc fdiff:undef,,mb8ic40,0.1",
            "model.log:2: the line does not give the softmax's axis",
        ),
        ("\nMIOpenDriver reduceextreme -O 9", "model.log:2: -O"),
        ("\n--axis=5 8x40", "model.log:2: --axis=5 8x40: axis 5 is out of range"),
        ("MIOpenDriver conv -n 1", "no problem for one of opgen's operators; passed over 1"),
    ],
)
def test_bad_input_names_its_line_and_leaves_no_bundle(command, file, tmp_path, text, message):
    status, _, error = command(f"build --from {file(text)}")
    assert status == 2
    assert message in error
    assert not list(tmp_path.glob("*.opgen"))
