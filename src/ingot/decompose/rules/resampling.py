"""Rules for interpolation and sampling grids."""

from ingot.decompose.registry import Category

RULES = Category(
    "resampling",
    curated="""
        _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
        affine_grid_generator grid_sampler_2d upsample_bicubic2d upsample_bilinear2d
        upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d
        upsample_trilinear3d
    """,
)
