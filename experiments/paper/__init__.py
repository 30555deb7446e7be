"""The experiments of Wu, Zhang, Chérief-Abdellatif and Seldin (2024), and their tables."""
