"""Gates a project's costs against a recorded file, and keeps their history in asv's results."""
