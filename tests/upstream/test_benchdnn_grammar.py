import re

import pytest

from opgen._upstream.batch import Batch
from opgen._upstream.cases import case_of, skip_reason
from opgen._upstream.selection import Selection
from opgen._upstream.values import basic_regex
from opgen._upstream.words import Splicer, Word

pytestmark = pytest.mark.no_compile


def batch(line):
    return Batch(Splicer().splice(Word(text, "here") for text in line.split()))


def texts(line):
    return [problem.text() for problem in batch(line)]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "problems", "invalid"),
    [
        ("softmax/test_softmax_smoke", 104, 0),
        ("softmax/test_softmax_ci", 13888, 5888),
        ("softmax/test_softmax_acl", 316, 0),
        ("softmax/test_softmax_bfloat16", 9237, 4320),
        ("softmax/test_softmax_float16", 9237, 4320),
        ("softmax/test_softmax_all", 39519, 15840),
        ("softmax/test_softmax_gpu", 17039, 6720),
        ("softmax/harness_softmax_regression", 5, 0),
        ("softmax/harness_softmax_dropout", 64, 0),
        ("softmax/option_set_fwks_ext_gpu", 14, 0),
        ("softmax/option_set_fwks_key_gpu", 25, 0),
        ("prelu/test_prelu_smoke", 32, 0),
        ("prelu/test_prelu_ci", 1152, 0),
        ("prelu/test_prelu_bfloat16", 3344, 0),
        ("prelu/test_prelu_float16", 3344, 0),
        ("prelu/test_prelu_all", 13376, 0),
        ("prelu/test_prelu_gpu", 12248, 0),
        ("prelu/option_set_all", 836, 0),
    ],
)
def test_upstreams_files_expand_to_their_known_counts(command, shared, name, problems, invalid):
    line = f"--{name.partition('/')[0]} --batch={shared / 'cases/benchdnn' / name}"
    status, out, _ = command(f"benchdnn --mode=L {line}")
    assert status == 0
    assert re.search(f"^tests:{problems} passed:0 .* listed:{problems}$", out, re.MULTILINE)
    assert sum(skip_reason(problem) == "Invalid case" for problem in batch(line)) == invalid


def test_lists_multiply_in_upstreams_order_whatever_order_they_were_given_in():
    assert texts("--softmax --axis=0,1 --sdt=f16,bf16 2x3") == [
        "--sdt=f16 --axis=0 2x3",
        "--sdt=f16 2x3",
        "--sdt=bf16 --axis=0 2x3",
        "--sdt=bf16 2x3",
    ]


def test_options_stick_until_emptied_or_reset():
    assert texts("--softmax --dir=bwd_d --alg=softmax_log 1x2 --alg= 3x4 --reset 5x6 --mb=9 5x6") == [
        "--dir=BWD_D --alg=LOGSOFTMAX 1x2",
        "--dir=BWD_D 3x4",
        "5x6",
        "--mb=9 9x6",
    ]


def test_reset_restores_filters_and_not_global_options():
    (problem,) = batch("--mode=B --softmax --match=nothing 1x2 --reset 3x4")
    assert problem.command() == "--mode=B --softmax 3x4"


def test_a_plus_joins_and_a_comma_separates():
    assert texts("--softmax --attr-scales=,src:common:1e+2+dst:common:2 2x3") == [
        "2x3",
        "--attr-scales=src:common:1e+2+dst:common:2 2x3",
    ]


def test_names_keep_everything_and_short_weights_get_ones():
    (problem,) = batch('--prelu 4x16x3:4n"a:n*24&b"')
    assert (problem.shapes, problem.name) == (((4, 16, 3), (4, 1, 1)), '"a:n*24&b"')


def test_the_first_combination_that_does_not_match_drops_the_rest():
    assert texts("--softmax --match==f16 --sdt=f16,bf16,f16 2x3") == ["--sdt=f16 2x3"]


@pytest.mark.parametrize(
    ("pattern", "matches", "misses"),
    [("a+b", "a+b", "aab"), (r"\(ab\)\{2\}", "abab", "ab"), ("*2", "x*2", "22"), ("^[[:digit:]]x[(]", "2x(", "ax(")],
)
def test_match_is_a_basic_regular_expression(pattern, matches, misses):
    assert basic_regex(pattern).search(matches)
    assert not basic_regex(pattern).search(misses)


def test_state_flows_into_a_batch_file_and_back_out(tmp_path):
    (tmp_path / "far").mkdir()
    (tmp_path / "far/outer").write_text("--batch=inner\n3x4")
    (tmp_path / "far/inner").write_text("1x2 --axis=0")
    assert texts("--softmax --sdt=f16 --batch=far/outer --batch=inner") == [
        "--sdt=f16 1x2",
        "--sdt=f16 --axis=0 3x4",
        "--sdt=f16 --axis=0 1x2",
    ]


@pytest.mark.parametrize(
    "saved",
    [
        str,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace(" ", "\t").replace("\n", " \n\n"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "file").write_bytes(saved("--sdt=f16, \\\n  s8,\\\n u8 # 9x9\n#8x8\n2x3_na#b\n").encode())
    assert texts("--softmax --batch=file") == [f"--sdt={dtype} 2x3_na#b" for dtype in ("f16", "s8", "u8")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--axes=1", "unknown option '--axes'; did you mean '--axis'?"),
        ("--axis 1", "after an equals sign"),
        ("--axis=one", "not a whole number"),
        ("--sdt=f32,f33", "unknown type 'f33'"),
        ("--stag=ABX", "not a format tag"),
        ("--attr-post-ops=add", "must have the form add:TYPE"),
        ("--attr-post-ops=rellu", "did you mean 'relu'?"),
        ("--attr-scales=src:common:nan", "not a finite number"),
        ("--attr-dropout=2", "from 0 to 1"),
        (r"--match=\(", "not a regular expression"),
        ("--perf-template=%speed%", "unknown field 'speed'"),
        ("2xx3", "not a softmax problem"),
        ("2x3:1x3", "not a softmax problem"),
        ("--batch=absent", "no batch file 'absent'"),
        ("--batch=file", "cycle: file -> file"),
        (" ".join(f"--{name}={',' * 99}" for name in ("sdt", "ddt", "axis", "dir")) + " 2x3", "limit is 1,000,000"),
    ],
)
def test_bad_input_is_refused_with_its_line_before_anything_runs(command, tmp_path, line, message):
    (tmp_path / "file").write_text(f"2x3\n\n{line}\n")
    status, out, error = command("benchdnn --softmax --batch=file")
    assert (status, out) == (2, "")
    assert error.startswith("error: file:3: ")
    assert message in error


def test_files_that_include_each_other_many_times_over_are_refused(command, tmp_path):
    for level in range(12):
        (tmp_path / str(level)).write_text(f"--batch={level + 1}\n" * 10)
    (tmp_path / "12").write_text("")
    status, _, error = command("benchdnn --softmax --batch=0")
    assert status == 2
    assert "more than 500,000 words" in error


def test_utf16_is_named(command, tmp_path):
    (tmp_path / "file").write_text("2x3\n", "utf-16")
    assert "UTF-16" in command("benchdnn --softmax --batch=file")[2]


def test_trailing_options_warn_and_no_problem_at_all_fails(command):
    status, _, error = command("benchdnn --mode=L --softmax 2x3 --axis=0")
    assert (status, "--axis=0 has no effect" in error) == (0, True)
    assert command("benchdnn --softmax --axis=0")[0] == 1
    assert command("benchdnn 2x3")[0] == 2


MANY = "--softmax --sdt=f32,f16,bf16,s8 --alg=softmax,logsoftmax --inplace=0,1 --axis=0,1 2x3 40x50 6x7"


@pytest.mark.parametrize("count", [1, 3, 8, 200])
def test_shards_cover_a_batch_once(count):
    shards = [Selection(batch(MANY), None, 0, (number + 1, count)) for number in range(count)]
    assert sorted(index for shard in shards for index, _ in shard) == list(range(96))


def test_shards_keep_the_problems_of_one_formula_together():
    for number in range(1, 9):
        shard = Selection(batch(MANY.replace("--inplace=0,1", "")), None, 0, (number, 8))
        assert len({(it.options["sdt"], it.options["alg"]) for _, it in shard}) == 1


def test_a_sample_is_seeded_and_holds_only_valid_problems():
    first, again, other = (list(Selection(batch(MANY), 20, seed, None)) for seed in (1, 1, 2))
    assert first == again != other
    assert [skip_reason(problem) for _, problem in first] == [None] * 20


def test_a_problem_becomes_the_call_that_it_describes():
    (problem,) = batch(
        "--softmax --sdt=bf16 --ddt=u8 --stag=aBx8b --attr-scales=src:common:64 --attr-dropout=0.5:7:undef:3 "
        "--attr-post-ops=binary_add:f16:per_oc+LINEAR:2+select:f32.3:1 2x19x3"
    )
    entry = case_of(problem).entry()
    assert entry["out"] == {"shape": "2x19x3", "dtype": "u8", "layout": "aBc8b"}
    assert (entry["src_scale"], entry["dropout"], entry["dropout_key"], entry["dropout_offset"]) == (64, 0.5, 7, 3)
    assert entry["post_ops"] == [
        ("add", {"shape": "1x19x1", "dtype": "f16"}),
        ("linear", 2, 0),
        ("select", {"shape": "2x19x1", "dtype": "f32", "layout": "aBc8b"}, {"shape": "2x1x1", "dtype": "s8"}),
    ]
