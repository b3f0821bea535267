"""Building bundles: recipe -> sample calls -> kernels for each target -> modules -> zip."""
