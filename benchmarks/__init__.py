"""Defines the asv benchmarks of softwarp. asv treats an increase as a regression, so they track costs and seconds."""
