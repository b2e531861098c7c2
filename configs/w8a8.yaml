# INT8 weights and inputs. Calibration folds the inputs' outliers into the weights, and needs little text for that.
format: w8a8
effort: fast
