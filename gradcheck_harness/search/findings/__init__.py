"""The known defects, and the evidence by which a failure is given the name of one."""
