# The most accurate lut3. Add `calibration: FILE`, with text like that which the model will meet.
format: lut3
effort: best
