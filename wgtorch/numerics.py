"""Where pickles made by version 1 look for reports, tolerances and references."""

import sys

from wgtorch.verification import isolation, recorded, report, tolerance

sys.modules[f"{__name__}.isolation"] = isolation
sys.modules[f"{__name__}.references"] = recorded
sys.modules[f"{__name__}.report"] = report
sys.modules[f"{__name__}.tolerance"] = tolerance
