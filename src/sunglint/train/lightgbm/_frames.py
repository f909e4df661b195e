"""Makes a pandas frame's types ones that LightGBM accepts."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd


def normalize_pandas_for_lightgbm(df: pd.DataFrame) -> pd.DataFrame:
    """Give Arrow-backed number and boolean columns pandas' nullable types, such as Int64.

    Other columns stay as they are, and `df` is not changed.
    """
    import pandas as pd

    if not isinstance(df, pd.DataFrame):
        raise TypeError(f"df must be a pandas DataFrame, not {type(df).__name__}.")
    types = {}
    for column, dtype in df.dtypes.items():
        if isinstance(dtype, pd.ArrowDtype) and dtype.kind in "biuf":
            bits = dtype.pyarrow_dtype.bit_width
            types[column] = {
                "b": "boolean",
                "i": f"Int{bits}",
                "u": f"UInt{bits}",
                "f": f"Float{max(bits, 32)}",  # There is no Float16.
            }[dtype.kind]
    return df.astype(types) if types else df
