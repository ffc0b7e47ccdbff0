# The public names. `__init__.py` imports each from here on first use.

from litelower.interpreter import Interpreter as Interpreter
from litelower.interpreter import OpResolverType as OpResolverType
from litelower.interpreter import load_delegate as load_delegate
from litelower.loading import LoadedModel as LoadedModel
from litelower.loading import load as load
from litelower.planning.report import Report as Report
from litelower.planning.report import inspect as inspect
from litelower.plugin import Delegate as Delegate
from litelower.render.dot import to_dot as to_dot
from litelower.render.html import to_html as to_html
from litelower.runtime.random_inputs import random_inputs as random_inputs
from litelower.tools.bench import bench as bench
from litelower.tools.bench.profiling import profile as profile
from litelower.tools.compare import compare as compare
from litelower.tools.compile import compile as compile
from litelower.tools.convert import convert as convert
from litelower.tools.install import install as install
from litelower.tools.media.samples import Preprocessing as Preprocessing
from litelower.tools.regress import regress as regress
from litelower.tools.regress.baseline import check_baseline as check_baseline
from litelower.tools.run_files import run_files as run_files
from litelower_models.builder import Builder as Builder
from litelower_models.diagnostics import Diagnostic as Diagnostic
from litelower_models.diagnostics import ModelError as ModelError
