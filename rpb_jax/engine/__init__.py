"""The one engine of runs and streams: settings, stages, fitting, measuring, predicting."""
