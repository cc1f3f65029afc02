"""The gate that combines and calibrates votes, fitted on the votes that were served."""
