"""``fedcv export``: a stored model as ONNX."""

from jsonargparse import Namespace

from fedcv.cli.options.serving import EXPORT_OPTIONS
from fedcv.cli.outputs import check_output
from fedcv.cli.prediction import options_for
from fedcv.serving.export import export_model
from fedcv.serving.loading import load_model
from fedcv.system.console import say


def run(options: Namespace) -> None:
    output, model = check_output(options.output, options), load_model(options.run, client=options.client)
    given = options_for(model, model.exportable, options, EXPORT_OPTIONS)
    say("Exporting, and checking the result under onnxruntime.")
    about = export_model(model, output, **given)
    print(f"Wrote {output}. Its outputs are {', '.join(about['outputs'])}, and its inputs:")
    print(*(f"  {name}, {text}." for name, text in about["inputs"].items()), *about["notices"], sep="\n")
