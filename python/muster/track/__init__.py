"""`muster track`: mirrors a job into an experiment tracker."""
