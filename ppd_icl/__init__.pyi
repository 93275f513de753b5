# What type checkers and editors see in place of the lazy imports.
from ppd_icl.bins import Binned as Binned
from ppd_icl.constructions import conjugate_gradient as conjugate_gradient
from ppd_icl.constructions import jacobi as jacobi
from ppd_icl.constructions import momentum as momentum
from ppd_icl.constructions import richardson as richardson
from ppd_icl.constructions.readout import calibrated as calibrated
from ppd_icl.distributions import Mixture as Mixture
from ppd_icl.distributions import Normal as Normal
from ppd_icl.errors import DivergenceError as DivergenceError
from ppd_icl.errors import InputError as InputError
from ppd_icl.errors import PPDWarning as PPDWarning
from ppd_icl.evaluation import evaluate as evaluate
from ppd_icl.gp.priors import TaskDistribution as TaskDistribution
from ppd_icl.kernels import GP as GP
from ppd_icl.models.model import Model as Model
from ppd_icl.probes import probe as probe
from ppd_icl.regression.estimator import PPDRegressor as PPDRegressor
from ppd_icl.regression.predictive import Predictive as Predictive
from ppd_icl.regression.validation import cross_validate as cross_validate
from ppd_icl.tables.training import read_training as read_training
from ppd_icl.tasks import Context as Context
from ppd_icl.training.config import configure as configure
from ppd_icl.training.loop import train as train
from ppd_icl.training.loop import untrained as untrained
from ppd_icl.training.storage import load_model as load_model
from ppd_icl.training.storage import save_model as save_model
from ppd_icl.training.storage import shipped_models as shipped_models
from ppd_icl.transformer.head import bin_head as bin_head
from ppd_icl.transformer.head import moments as moments
from ppd_icl.transformer.shared import forward as forward
from ppd_icl.transformer.shared import trace as trace
from ppd_icl.transformer.weights import Head as Head
from ppd_icl.transformer.weights import Layer as Layer
from ppd_icl.transformer.weights import Transformer as Transformer
from ppd_icl.transformer.weights import repeat as repeat

__version__: str
