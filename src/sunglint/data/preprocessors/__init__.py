"""Ready-made preprocessors. Each works on Arrow columns, and fits in one pass over a dataset."""

from sunglint.data.preprocessors._chain import Chain
from sunglint.data.preprocessors._encoders import (
    Categorizer,
    LabelEncoder,
    MultiHotEncoder,
    OneHotEncoder,
    OrdinalEncoder,
)
from sunglint.data.preprocessors._imputer import SimpleImputer
from sunglint.data.preprocessors._scalers import (
    MaxAbsScaler,
    MinMaxScaler,
    RobustScaler,
    StandardScaler,
)
from sunglint.data.preprocessors._vectors import Concatenator, Normalizer, TorchVisionPreprocessor

__all__ = [
    "Categorizer",
    "Chain",
    "Concatenator",
    "LabelEncoder",
    "MaxAbsScaler",
    "MinMaxScaler",
    "MultiHotEncoder",
    "Normalizer",
    "OneHotEncoder",
    "OrdinalEncoder",
    "RobustScaler",
    "SimpleImputer",
    "StandardScaler",
    "TorchVisionPreprocessor",
]
