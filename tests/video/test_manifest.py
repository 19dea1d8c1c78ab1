import codecs
from pathlib import Path

import pytest

from fedcv import FedCVError
from fedcv.video.io.manifest import read_manifest

CLEAN = "path,camera,label,start,end\nday 1/café.mp4,01,NA,1.5,90\nb.mp4,2,007,,\n"
VARIANTS = {
    "clean": CLEAN.encode(),
    "bom and crlf": codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n").encode(),
    "old mac line ends": CLEAN.replace("\n", "\r").encode(),
    "utf-16 tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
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
