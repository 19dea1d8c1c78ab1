import codecs
from pathlib import Path

import numpy as np
import pytest

from fedcv import FedCVError
from fedcv.data.tables import write_table
from fedcv.video import ClipDataModule
from fedcv.video.data.synthetic import write_video
from fedcv.video.io.layouts import survey
from fedcv.video.io.manifest import read_manifest
from tests.cli.test_command import run

CLEAN = "path,camera,label,start,end\nday 1/café.mp4,01,NA,1.5,90\nb.mp4,2,007,,\n"
VARIANTS = {
    "clean": CLEAN.encode(),
    "bom and crlf": codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n").encode(),
    "old mac line ends": CLEAN.replace("\n", "\r").encode(),
    "utf-16 tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-32": CLEAN.encode("utf-32"),
    "windows-1252": CLEAN.encode("cp1252"),
    "decomposed accent": CLEAN.replace("é", "e\u0301").encode(),
    "semicolons and decimal commas": ("sep=;\n" + CLEAN.replace(",", ";").replace("1.5", "1,5")).encode(),
    "header case and spaces": CLEAN.replace("path,camera", " PATH ,Camera").replace(",NA,", ', "NA" , ').encode(),
    "title and empty rows": ('The "lobby, clips\n\n' + CLEAN.replace("\nb", "\n,,,,\n\nb")).encode(),
    "backslashes": CLEAN.replace("/", "\\").encode(),
    "clock times and short rows": CLEAN.replace("90", "1:30").replace("007,,", "007").encode(),
    "extra columns": "".join(f"{i},{line},,\n" for i, line in enumerate(CLEAN.splitlines())).encode(),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_manifest_reads_the_same_however_it_was_saved(variant):
    Path("clips.csv").write_bytes(VARIANTS[variant])
    assert [(c.path, c.camera, c.label, c.start, c.end) for c in read_manifest(Path())] == [
        (Path.cwd() / "day 1" / "café.mp4", "01", "NA", 1.5, 90),
        (Path.cwd() / "b.mp4", "2", "007", None, None),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("path,camera,label\n", "lists no clips"),
        ("path,camra,label\na,1,x\n", "no column camera. Is it camra"),
        ("path,camera,label,label\na,1,x,y\n", "two columns named label"),
        ("path,camera,label,subjects\na,1,x,y\n", "Did you mean subject"),
        ("path,camera,label\na,1,sit, then stand\n", "line 2: 4 cells under 3 columns"),
        ('path,camera,label\n\na,1,"x\nb,1,y\n', "line 3: a quote"),
        ("path,camera,label\na,,x\n", "line 2: the camera is empty"),
        ("path,camera,label,split\na,1,x,exam\n", "split must be train, val, test, query or gallery"),
        ("path,camera,label,start,end\na,1,x,5,2\n", "must come after start"),
        ("path,camera,label,start\na,1,x,nan\n", "not a number"),
        ("path,camera,label,t0,t1\na,1,x,0,1\na,1,x,1,2\na,1,x,#REF!,3\n", "line 4, t0: '#REF!' is not a number"),
        ("path,camera,label,start\na,1,x,-1\n", "negative"),
        ("path;camera;label;start\na;1;x;1,234\n", "could be 1234 or 1.234"),
        ("path,camera,label\na,1,walk\nb,1,Walk\n", "'walk' on line 2 and 'Walk' on line 3"),
        ("path,camera,label\na,1,x\nb,1.0,x\n", "'1' on line 2 and '1.0' on line 3"),
        ("PK\x03\x04", "Save it as CSV"),
    ],
)
def test_a_bad_manifest_is_refused_with_its_cause(text, message):
    Path("clips.csv").write_text(text)
    with pytest.raises(FedCVError, match=message):
        read_manifest(Path("clips.csv"))


@pytest.mark.parametrize(("encoding", "label"), [("windows-1251", "ходьба"), ("shift_jis", "歩く"), ("utf-16-be", "é")])
def test_another_encoding_is_read_with_the_option_and_never_silently_without(manifest, encoding, label, caplog, capsys):
    manifest.write_bytes(manifest.read_text().replace("run", label).encode(encoding))
    (data := ClipDataModule(manifest, encoding=encoding)).setup("fit")
    assert label in data.classes and not caplog.text
    assert run(f"inspect clips --encoding {encoding}") == 0 and label in capsys.readouterr().out
    run("inspect clips")
    assert "set the option encoding" in caplog.text + capsys.readouterr().err
    assert run("inspect clips --encoding klingon") == run("inspect clips --encoding ascii") == 2


def test_names_that_we_write_are_read_back_unchanged():
    names = ["-1", "+49", "=A1", "@home", "'-2", "'tis", "a-b"]
    write_table(Path("clips.csv"), ["path", "camera", "label"], [[f"{name}.mp4", name, name] for name in names])
    assert [(c.path.stem, c.camera, c.label) for c in read_manifest(Path())] == [(name,) * 3 for name in names]
    assert "'=A1" in Path("clips.csv").read_text()


def test_names_that_nearly_match_draw_a_warning(caplog):
    names = ["lobby", "lobby.", "ｌｏｂｂｙ", "sit down", "sit-down", "01", "1", "-1", "1.5", "15", "10"]
    write_table(Path("clips.csv"), ["path", "camera", "label"], [["a.mp4", name, "x"] for name in names])
    survey(Path("clips.csv"))
    assert caplog.text.endswith(": '01' and '1', 'lobby' and 'lobby.' and 'ｌｏｂｂｙ', 'sit down' and 'sit-down'.\n")


def segments(header, *rows):
    """Of two videos of 10 seconds and 50 frames, and of features."""
    for name in "ab":
        write_video(Path(f"{name}.mp4"), np.zeros((50, 16, 16, 3), np.uint8), rate=5)
    np.save("f.npy", np.zeros((9, 2)))
    Path("clips.csv").write_text("\n".join([f"path,{header}", *rows]))
    return [(clip.start, clip.end) for clip in read_manifest(Path("clips.csv"), labelled=False)]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        *((names, "1.5,4") for names in ("time_start,time_end", "start,stop", "t0,t1", "onset,offset", "From,To")),
        ("StartTime,EndTime", "0:01.5,0:04"),
        ("begin (ms),end (ms)", "1500,4000"),
        ("start,duration", "1.5,2.5"),
        ("start,end,duration,start_frame", "1.5,4,2.5,7"),
    ],
)
def test_times_under_other_plain_names_are_read(header, cells):
    assert segments(header, f"a.mp4,{cells}") == [(1.5, 4)]


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("start_frame,end_frame", "a.mp4,5,20"),
        ("start_time,end_time", "f.npy,1,2"),
        ("begin,end_ms", "a.mp4,1,2000"),
        ("offset,duration", "a.mp4,1,2"),
        ("duration", "a.mp4,3"),
        ("frames", "a.mp4,5-20"),
        ("timestamp", "a.mp4,3.5"),
        ("start_time", "a.mp4,1900-01-01T00:00:02"),
        ("first,last", "a.mp4,1,5"),
        ("take_start", "a.mp4,1"),
        ("anfang,ende", "a.mp4,1,2"),
        ("when", "a.mp4,00:00:03:12"),
        ("part", "a.mp4,1.5-3"),
        ("p", "a.mp4,1 a.mp4,4"),
        ("p,q", "a.mp4,1,3 b.mp4,2.5,8"),
    ],
)
def test_other_columns_that_may_be_times_are_refused_by_name(header, rows):
    with pytest.raises(FedCVError, match=f"times in {header.replace(',', ', ')}, .*start and end.*note_"):
        segments(header, *rows.split())
    assert set(segments("note_" + header.replace(",", ",note_"), *rows.split())) == {(None, None)}


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("duration,num_frames,length_ms", "a.mp4,10.0,50,10000"),
        ("frames", "f.npy,9"),
        ("fps,frame_width,height,clip_id", "a.mp4,5,16,16,1 b.mp4,5,16,16,2"),
        ("recorded,time,from", "a.mp4,2024-03-01T10:00:00,morning,Oslo"),
        ("rank,confidence", "a.mp4,1,0.7 a.mp4,2,0.2"),
        ("p,q", "a.mp4,1,300 b.mp4,2,800"),
    ],
)
def test_columns_that_describe_whole_files_are_let_be(header, rows):
    assert set(segments(header, *rows.split())) == {(None, None)}
