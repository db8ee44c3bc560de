from .maps import Elementwise as Elementwise
from .operators import amax as amax
from .operators import amin as amin
from .operators import frobenius_norm as frobenius_norm
from .operators import logsumexp as logsumexp
from .operators import mean as mean
from .operators import sum as sum
from .reductions import Reduction as Reduction
