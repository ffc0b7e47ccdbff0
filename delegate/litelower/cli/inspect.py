"""`litelower inspect`."""

from litelower.cli.options import (
    BackendsOption,
    InputShapeOption,
    ModelArgument,
    parse_backends,
    parse_input_shapes,
)


def inspect(
    model: ModelArgument, backends: BackendsOption = None, input_shape: InputShapeOption = None
) -> None:
    """Validate a model and show where each node would run."""
    from litelower import report
    from litelower.cli.output import show
    from litelower.render.terminal import diagnostic_text

    found = report.inspect(model, parse_backends(backends), parse_input_shapes(input_shape))
    show(*map(diagnostic_text, found.diagnostics))
