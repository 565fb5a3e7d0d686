runmgr: {keep_last: 1}
