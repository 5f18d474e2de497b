"""Detection and recognition of lines of text.

`predictor` runs the pipeline. An image that `single_line` finds to be one line goes straight to the
recognizer. Any other goes to `detector.detect_text`, the only entry point of page segmentation,
which yields line crops. A `recognizer.Recognizer` turns each crop into a `LineRecognition`:
`ctc_recognizer` with a CTC model, and `character_recognizer` with a classifier.

Boxes are `results.Box`: (left, top, right, bottom). A length "in text heights" is a multiple of
the height of the characters. SciPy is slow to import, so the path for single lines does without it.
"""
