import csv
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import raypath
from raypath.cli import main
from raypath.cohorts import tcga
from raypath.errors import InputError
from raypath.storage import files
from raypath.study.cohort import read_cohort
from raypath.study.splits import make_folds
from raypath.tables.table import read_table
from tests.textract_replies import Sheet, job_reply, single_reply

ROOT = Path(__file__).parents[2]
LABELS = "patient,label,age\nP1,a,50\nP10,b,NA\nP2,a,61\n"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(*names, content=""):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    return names[0]


def build(labels=LABELS, **options):
    return raypath.build_cohort(put("labels.csv", content=labels), "cohort.csv", **options)


def rows(name="cohort.csv"):
    return list(csv.reader(Path(name).read_text().splitlines()))


def left_out():
    return {(reason, Path(source).name or patient) for reason, patient, source, _ in rows("cohort-left-out.csv")[1:]}


def test_every_file_and_patient_is_in_the_cohort_or_listed():
    put("s/P1_a.1.svs", "s/P1_a.2.svs", "s/copy/P1_a.1.svs", "s/p10/x.ndpi", "s/P100.svs", "s/P3.svs", "s/._P2.svs")
    put("s/P2/P1.svs", "r/P1.PDF")
    Path("s/P2.svs").symlink_to("gone")
    built = build(LABELS + "P3,,40\n", slides="s", reports="r", keep="years=age")
    assert rows() == [
        ["case_id", "label", "years", "slide", "report"],
        ["P1", "a", "50", "s/P1_a.1.svs", "r/P1.PDF"],
        ["P1", "a", "50", "s/P1_a.2.svs", ""],
        ["P10", "b", "", "s/p10/x.ndpi", ""],
    ]
    assert left_out() == {
        ("duplicate", "P1_a.1.svs"),
        ("orphan", "P100.svs"),
        ("no_label", "P3.svs"),
        ("other_file", "._P2.svs"),
        ("ambiguous", "P1.svs"),
        ("missing", "P2.svs"),
        ("no_files", "P2"),
    }
    assert built.file_counts == {"slide": (3, 2), "report": (1, 1)}


def test_ids_are_text_and_paths_work_from_the_written_file(tmp_path):
    ids = ["007", "1e3", "7", "=1", "NA"]
    put(*(f"f/scan_{case_id}_x.h5" for case_id in ids))
    put("labels.csv", content="id,label\n" + "".join(f"{case_id},0\n" for case_id in ids))
    raypath.build_cohort("labels.csv", "study/cohort.csv", features="f", id_pattern="scan_(.+)_")
    table = read_table(str(tmp_path / "study/cohort.csv"), "case_id")
    assert table.cells("case_id") == ids
    assert table.paths("features") == [str(tmp_path / f"f/scan_{case_id}_x.h5") for case_id in ids]


def test_linked_folders_are_followed_once_and_equal_names_may_differ():
    put("store/P1/first/1.png", "store/P1/second/1.png", "i/P10.jpg")
    Path("i/linked").symlink_to("../store")
    Path("store/loop").symlink_to("../i")
    assert build(images="i").file_counts == {"image": (3, 2)}


def test_a_slide_of_several_files_is_listed_once():
    put("s/P1/a.dcm", "s/P1/b.dcm", "s/P2.mrxs", "s/P2/Data0000.dat")
    assert build(slides="s").file_counts == {"slide": (2, 2)}


def test_a_slide_table_chooses_slides_and_names_their_patients():
    put("f/x.h5", "f/P1_other.h5", "f/deep/y.1.h5")
    put("slides.csv", content="FILENAME,PATIENT\nx.svs,P1\ndeep/y.1.h5,P10\nz,P2\n")
    raypath.build_cohort([put("clini.csv", content=LABELS), "slides.csv"], "cohort.csv", features="f")
    assert rows()[1:] == [["P1", "a", "f/x.h5"], ["P10", "b", "f/deep/y.1.h5"]]
    assert left_out() == {("orphan", "P1_other.h5"), ("missing", "z"), ("no_files", "P2")}


def test_a_table_may_stand_for_a_class():
    put("one.csv", content="case_id\nP1\n"), put("year=2/two.csv", content="PATIENT,kind\nP2,b\nP3,c\n")
    raypath.build_cohort(["a=one.csv", Path("year=2/two.csv")], "cohort.csv", label="kind", only=["a", "B"])
    assert rows() == [["case_id", "kind"], ["P1", "a"], ["P2", "b"]]
    assert left_out() == {("other_class", "P3")}


def test_saved_textract_replies_are_reports_and_other_json_is_not():
    sheet = Sheet(*["A line of the report"] * 40)
    put("r/P1.json", "r/P2.json", "r/P2.pdf.json", content=json.dumps(single_reply(sheet)))
    put("r/P10.JSON", content=json.dumps([job_reply(sheet)], indent=2, sort_keys=True))
    put("r/P1_metadata.json", "r/P2.pdf", content='{"pages": 3}')
    build(reports="r")
    assert [row[-1] for row in rows()[1:]] == ["r/P1.json", "r/P10.JSON", "r/P2.pdf"]
    assert left_out() == {("other_file", "P1_metadata.json"), ("duplicate", "P2.json"), ("duplicate", "P2.pdf.json")}


def test_folders_and_the_cohort_may_be_on_s3(s3):
    for name in ("r/P1.txt", "r/P10/a.pdf", "r/Q.txt", "r-old/P2.txt"):
        files.write_bytes(f"{s3}/cohorts/{name}", b"text")
    files.write_json(f"{s3}/cohorts/r/P10/b.json", single_reply(Sheet("text")))
    built = raypath.build_cohort(put("l.csv", content=LABELS), f"{s3}/cohorts/c.csv", reports=f"{s3}/cohorts/r/")
    found = read_table(built.uri, "case_id").paths("report")
    assert found == [f"{s3}/cohorts/r/{name}" for name in ("P1.txt", "P10/a.pdf", "P10/b.json")]
    assert read_table(built.left_out_uri, "reason").cells("reason") == ["no_files", "orphan"]


@pytest.mark.parametrize("name", ["cohort.csv", "cohort-left-out.csv"])
def test_no_file_is_overwritten(name):
    put(name, content="mine")
    with pytest.raises(InputError, match="never overwritten"):
        build()
    assert Path(name).read_text() == "mine"


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (LABELS + "P1,b,50\n", {}, "line 5: patient 'P1' has 'b' as label, but 'a' in .*line 2"),
        (LABELS + "P1,a,51\n", {"keep": "age"}, "table input's `file`"),
        (LABELS, {"label": "lable"}, "for --label. Did you mean 'label'"),
        (LABELS, {"patient": "case"}, "for --patient"),
        (LABELS, {"keep": "label"}, "two columns 'label'"),
        (LABELS, {"only": "z"}, "no patient has that label"),
        (LABELS, {"id_pattern": "("}, "no regular expression"),
        (LABELS, {"slides": "absent"}, "cannot be listed"),
        (LABELS, {"features": "s"}, "no features file"),
        (LABELS, {"slides": "s"}, "differs in size or format"),
        (LABELS, {"slides": "s", "images": "s"}, "both slide and image"),
        (LABELS, {"slides": "s", "id_pattern": "x"}, "no patient is left"),
        (LABELS, {"hospitals": "sites.csv"}, "'P1' is none"),
        ("name,label\nP1,a\n", {}, "no id column"),
        ("case_id,slide_id,label\nP1,x,a\nP2,x,a\n", {}, "listed for 'P2', and for 'P1'"),
    ],
)
def test_wrong_input_is_named_and_nothing_is_written(labels, options, message):
    put("s/P1.svs", "s/P1.tiff"), put("sites.csv", content="site,hospital\n05,A\n")
    with pytest.raises(InputError, match=message):
        build(labels, **options)
    assert not list(Path().glob("cohort*"))


CLAM = "case_id,slide_id,label\nA,007,0\nA,7,0\nB,1e3,1\nC,NA,1\nD,123,0\nE,5,1\n"


@pytest.mark.parametrize(
    "split",
    [
        ",train,val,test\n0,007,123.0,NA\n1,7,,99\n2,1e3,,\n",
        ",train,val,test\n007,True,False,False\n7,True,False,False\n1e3,True,False,False\n123,False,True,False\n"
        "NA,False,False,True\n99,False,False,True\n5,False,False,False\n",
    ],
)
def test_a_split_file_becomes_a_column(split):
    build(CLAM, splits=put("splits_0_bool.csv", content=split))
    assert [(case_id, side) for case_id, _, side in rows()] == [
        ("case_id", "splits_0"),
        *zip("ABCD", ["train", "train", "test", "val"], strict=True),
    ]
    assert left_out() == {("no_split", "E"), ("orphan", "99")}


def test_a_patient_on_two_sides_is_refused_or_moved_to_test():
    split = put("s.csv", content=",train,test\n0,007,7\n1,1e3,\n")
    with pytest.raises(InputError, match="'A' has slides in train and test"):
        build(CLAM, splits=split)
    assert "'A'" in build(CLAM, splits=split, mend_splits=True).notes[0]
    assert rows()[1:] == [["A", "0", "test"], ["B", "1", "train"]]


@pytest.mark.parametrize(
    ("row", "message"), [("0,8,5", "'8' could be '008'"), ("0,5,", "'test' is empty"), ("0,x,y", "none of its slides")]
)
def test_a_split_that_does_not_fit_is_refused(row, message):
    with pytest.raises(InputError, match=message):
        build(CLAM + "F,008,1\n", splits=put("s.csv", content=f",train,test\n{row}\n"))


def test_a_manifest_without_a_size_passes_the_file():
    put("gdc/u/P1.svs", content="pixels")
    tables = [put("m.txt", content="id\tfilename\tmd5\tsize\nu\tP1.svs\tm\t\n"), put("l.csv", content=LABELS)]
    assert raypath.build_cohort(tables, "cohort.csv", slides="gdc").file_counts == {"slide": (1, 1)}


@given(
    st.text("019AENZ", min_size=6, max_size=6).map(lambda code: f"TCGA-{code[:2]}-{code[2:]}"),
    st.sampled_from([("01Z", False), ("06A", False), ("10A", True), ("11Z", True)]),
    st.sampled_from([("00-DX1", False), ("00-DXA", False), ("01-TS1", True), ("0B-BSB", True), ("03-MS3", True)]),
    st.uuids(),
)
def test_a_barcode_is_read_from_a_file_name(case, sample, section, uuid):
    barcode = f"{case}-{sample[0]}-{section[0]}"
    name = f"{barcode}.{uuid}.svs"
    assert (tcga.case_in(name), tcga.site_of(case)) == (case, case[5:7])
    assert tcga.slide_in(name) == tcga.Slide(barcode, frozen=section[1], normal=sample[1])
    assert tcga.slide_in(f"{case}.{uuid}.PDF") is None


def test_the_manuals_walk_from_a_manifest_to_the_published_comparison(capsys):
    projects = {"KIRC": "BP", "KIRP": "NA", "KICH": "KL", "LUAD": "05", "LUSC": "1E"}
    cases = {f"TCGA-{code}-{number:04d}": name for name, code in projects.items() for number in range(11)}
    slides = {case: f"{case}-01Z-00-DX1.ab.svs" for case in cases}
    names = [*slides.values(), *(f"{case}.CD.PDF" for case in cases)]
    names += ["TCGA-BP-0001-01A-01-TS1.ab.svs", "TCGA-BP-0001-11Z-00-DX1.ab.svs"]
    paths = {name: put(f"gdc/uuid{number}/{name}") for number, name in enumerate(names)}
    put("gdc/uuid1/annotations.txt", f"gdc/uuid1/logs/{names[1]}.parcel")
    sizes = dict.fromkeys(names, 0) | {slides["TCGA-NA-0000"]: 9}
    Path(paths[slides["TCGA-05-0000"]]).rename(paths[slides["TCGA-05-0000"]] + ".partial")
    Path(paths["TCGA-KL-0000.CD.PDF"]).unlink()
    listed = "".join(f"u\t{name}\tm\t{size}\treleased\n" for name, size in sizes.items())
    put("manifest.txt", content="id\tfilename\tmd5\tsize\tstate\n" + listed)
    clinical = "".join(f"TCGA-{name}\tuuid-{case}\t{case}\n" * 2 for case, name in cases.items())
    put("clinical.tsv", content="project.project_id\tcases.case_id\tcases.submitter_id\n" + clinical)
    put("sites.csv", content="TSS Code,Source Site\nBP,North\nNA,South\n5,North\n1E,West\n")

    command = re.search(
        r"^raypath (cohort manifest.*)$", (ROOT / "docs/slides-and-reports.md").read_text(), re.MULTILINE
    )[1]
    with pytest.raises(SystemExit) as ended:
        main(shlex.split(command))
    assert ended.value.code == 0
    assert "52 patients: KICH 10, KIRC 11, KIRP 10, LUAD 10, LUSC 11" in capsys.readouterr().out
    assert {entry for entry in left_out() if entry[0] not in ("no_files", "other_file")} == {
        ("frozen", names[-2]),
        ("normal", names[-1]),
        ("incomplete", slides["TCGA-NA-0000"]),
        ("incomplete", slides["TCGA-05-0000"] + ".partial"),
        ("missing", "TCGA-KL-0000.CD.PDF"),
    }

    study = raypath.load_study(shutil.copy(ROOT / "configs/mpath_net.yaml", "."))
    cohort = read_cohort(study, read_table(study.cohort, study.patient))
    (fold,) = make_folds(cohort, study.split, study.seed)
    assert (len(fold.train), len(fold.val), len(fold.test)) == (37, 5, 10)
    assert all(cohort.classes[label] == cases[case] for case, label in cohort.labels.items())
    hospitals = {"BP": "North", "NA": "South", "KL": "site KL", "05": "North", "1E": "West"}
    assert cohort.sites == {case: hospitals[case[5:7]] for case in cohort.labels}
    for column in ("slide", "report"):
        for case, path in zip(cohort.table.cells("case_id"), cohort.table.paths(column), strict=True):
            assert Path(path).is_file()
            assert Path(path).name.startswith(case)


def test_a_report_named_like_another_patients_slide_is_never_given_to_them():
    put("r/1.pdf", "r/2.pdf", "r/3.pdf")
    labels = "case_id,slide_id,label\n1,1,a\n1,2,a\n2,3,b\n3,4,a\n"
    build(labels, reports="r")
    assert left_out() >= {("ambiguous", "2.pdf"), ("ambiguous", "3.pdf")}
    raypath.build_cohort("labels.csv", "again.csv", reports="r", id_pattern=r"^(\d+)")
    assert [(row[0], row[-1]) for row in rows("again.csv")[1:]] == [(n, f"r/{n}.pdf") for n in "123"]


def test_images_of_one_name_and_size_are_compared_and_absent_ones_listed():
    put("i/10x/P1.png", "i/copy/P1.png", content="one")
    put("i/40x/P1.png", content="two")
    build("patient,filename,label\nP1,P1.png,a\nP1,gone.png,a\n", images="i")
    assert [row[-1] for row in rows()[1:]] == ["i/10x/P1.png", "i/40x/P1.png"]
    assert left_out() == {("duplicate", "P1.png"), ("missing", "gone.png")}


def test_kept_numbers_are_compared_as_numbers_and_ids_as_text(tmp_path):
    first, second = tmp_path / "a.csv", tmp_path / "b.csv"
    first.write_text("patient,label,days,code,sample_id\np1,a,3387.0,007,1.10\np2,b,1250,8,2\n")
    second.write_text("patient;days;code;sample_id;crp;count\np1;3387;7;1,1;2,5;1.250\np2;1.250;8;2;3;980\n")
    built = raypath.build_cohort([first, second], tmp_path / "cohort.csv", keep=["days", "count"])
    table = read_table(built.uri, "case_id")
    assert table.matrix(["days", "count"]).tolist() == [[3387, 1250], [1250, 980]]
    for column in ("code", "sample_id"):
        with pytest.raises(InputError, match=f"as {column}, but"):
            raypath.build_cohort([first, second], tmp_path / "other.csv", keep=column)
