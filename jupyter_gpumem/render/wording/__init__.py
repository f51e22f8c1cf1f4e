"""The sentences and tables of a report. Text and HTML both show these, so they carry the same facts."""
