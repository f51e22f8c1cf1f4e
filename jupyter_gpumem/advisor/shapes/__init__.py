"""Works out the shapes of expressions from those of the variables in them. Nothing here runs any code."""
